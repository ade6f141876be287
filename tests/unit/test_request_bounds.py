"""The checks that come before a request is parsed agree with the parsers, wherever the bytes are cut."""

import asyncio
import itertools
import json

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmpool import BadRequest, limits
from vmpool.fronts.bodies import JsonCheck
from vmpool.gateway.host_headers import HostReader, UnreadableRequest
from vmpool.rpc import wire
from vmpool.rpc.bounds import FrameCheck, needs_no_check
from vmpool.rpc.long_text import LongText, frame_in_pieces

TEXT = st.text('[]{},:"\\a\n語', max_size=40)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-9, 9) | TEXT,
    lambda inner: st.lists(inner, max_size=20) | st.dictionaries(TEXT, inner, max_size=20),
    max_leaves=40,
)
CUTS = st.lists(st.integers(0, 400), max_size=8)


def pieces(data, cuts):
    return [data[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]


def check_frame(message, cuts=()):
    frame, arrived = wire.frame(message), bytearray()
    check = FrameCheck(len(frame) - 4)
    for piece in pieces(frame, cuts):
        arrived += piece
        check.advance(arrived)


def check_json(value, cuts=()):
    check = JsonCheck()
    for piece in pieces(json.dumps(value).encode(), cuts):
        check.feed(piece)


@pytest.mark.parametrize("check", [check_frame, check_json])
@given(value=VALUES, cuts=CUTS)
@pytest.mark.slow
def test_no_value_hides_the_structure_that_follows_it(check, value, cuts):
    check([1, "method", {"name": value, "more": [0] * 100}], cuts)
    with pytest.raises(BadRequest, match="names and values"):
        check([1, "method", {"name": value, "more": [0] * (limits.MAX_VALUES + 1)}], cuts)


@pytest.mark.parametrize("check", [check_frame, check_json])
def test_the_largest_real_request_passes(check):
    rules, env = ["a" * 300] * limits.MAX_RULES, {str(number): "" for number in range(1024)}
    code = 'print([1, "\\"], {2: 3})\n' * 300_000
    check([1, "run_code", {"code": code, "allow": rules, "deny": rules, "env": env}, None, False, {}])


def test_the_check_is_left_out_only_for_frames_that_would_pass_it():
    assert needs_no_check(wire.frame([1, "run_code", {"code": "6 * 7"}, None, False, {"call": "0" * 24}]))
    deep = []
    for _ in range(limits.MAX_DEPTH):
        deep = [deep]
    check_frame(deep[0])
    for refused in (deep, [0] * (limits.MAX_VALUES + 1), [msgpack.ExtType(1, b"")]):
        assert not needs_no_check(wire.frame(refused))
        with pytest.raises(BadRequest):
            check_frame(refused)


def test_only_input_may_be_larger_than_code():
    large = bytes(limits.MAX_CODE_BYTES + 1)
    check_frame([1, "method", {"stdin": large, "command": large[1:]}])
    for parameters in ({"code": large}, {"env": {"stdin": large}}, {"stdin": [large]}):
        with pytest.raises(BadRequest, match=f"Bad {next(iter(parameters))}: it is larger"):
            check_frame([1, "method", parameters])


@given(st.lists(st.binary(max_size=20) | st.sampled_from([b"\xe8\xaa", b"\x9e"]), max_size=4), VALUES)
def test_a_long_text_arrives_as_the_string_that_its_bytes_decode_to(parts, other):
    async def framed():
        return b"".join(
            [piece async for piece in frame_in_pieces([0, {"text": LongText(parts), "and": other}])]
        )

    expected = [0, {"text": b"".join(parts).decode(errors="replace"), "and": other}]
    assert wire.take_message(bytearray(asyncio.run(framed()))) == expected


def hosts_in(data, cuts=()):
    reader = HostReader()
    return [host for piece in pieces(data, cuts) for host in reader.hosts_in(piece)]


GET = b"GET / HTTP/1.1\r\nHost: %s\r\n\r\n"


@given(CUTS)
def test_every_request_on_a_connection_shows_its_site(cuts):
    hidden = GET % b"in.a.body"
    post = b"POST / HTTP/1.1\r\nHost: two\r\nContent-Length: %d\r\n\r\n%s" % (len(hidden), hidden)
    upgrade = b"GET / HTTP/1.1\r\nHost: five\r\nUpgrade: websocket\r\n\r\n"
    sent = b"\r\n" + GET % b"one" + post + b"GET http://three/ HTTP/1.1\r\nHost: four\r\n\r\n" + upgrade
    assert hosts_in(sent + GET % b"six", cuts) == ["one", "two", "three", "four", "five", "six"]
    assert hosts_in(upgrade + b"\x81\x05hello", cuts) == ["five"]


@pytest.mark.parametrize(
    "sent",
    [b"SSH-2.0-x\r\n", b"GET key\r\n", b"\0\0\0\x08\x04\xd2\x16/", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"],
)
def test_other_protocols_pass(sent):
    assert hosts_in(sent + GET % b"as.its.data") == []


@pytest.mark.parametrize(
    "sent",
    [
        b"GET /  http/1.1\r\nHost: a\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost : b\r\n\r\n",
        b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        GET % b"a" + b"junk\r\n" + GET % b"b",
        b"GET /" + b"a" * 70_000,
    ],
    ids=range(6),
)
def test_http_that_could_be_read_in_two_ways_is_refused(sent):
    with pytest.raises(UnreadableRequest):
        hosts_in(sent)
