"""The gateway's parsers and the tunnel's flow control, against any input."""

import asyncio
import base64
import itertools
import random
import socket
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guest_agent import streams
from guest_agent.protocol import ProtocolError
from tests.fuzz.targets import client_hello
from vmpool.gateway.secrets import Mask, Secret, inject_secrets
from vmpool.gateway.server_name import UnreadableHello, peek_server_name
from vmpool.gateway.streams import SocketStream


@given(
    st.lists(st.sampled_from([b"a", b"b", b"aab", b"aabaabab"]), max_size=12), st.lists(st.integers(0, 40))
)
def test_a_mask_hides_a_value_wherever_the_stream_is_cut(parts, cuts):
    text, mask = b"".join(parts), Mask([b"aabaabab"])
    edges = [0, *sorted(cuts), None]
    shown = b"".join(mask.feed(text[start:end]) for start, end in itertools.pairwise(edges))
    assert shown + mask.flush() == text.replace(b"aabaabab", b"*" * 8)


def test_where_a_mask_cuts_a_stream_tells_nothing_of_its_value():
    for text in (b"guess: s", b"guess: secret-", b"line\nsec", b"\xffs"):
        assert Mask([b"secret-1"]).feed(text) == Mask([b"other-22"]).feed(text)
    assert Mask([b"secret-1"]).feed(b"data: s\n\n") == b"data: s\n\n"


def test_each_secret_is_filled_in_its_own_header_alone():
    secrets = [Secret([], b"authorization", b"<a>", b"\\1 <b>"), Secret([], b"x-key", b"<b>", b"second")]
    basic = b"basic " + base64.b64encode(b"<a>:")
    headers = [(b"AUTHORIZATION", b"token <a> <b>"), (b"X-Key", b"<a> <b>"), (b"Authorization", basic)]
    filled = [value for _, value in inject_secrets(secrets, headers)[0]]
    assert filled == [
        b"token \\1 <b> <b>",
        b"<a> second",
        b"Basic " + base64.b64encode(b"\\1 <b>:"),
        b"identity",
    ]
    untouched = [(b"Authorization", b"Basic !"), (b"Accept-Encoding", b"gzip")]
    assert inject_secrets(secrets, untouched)[0] == untouched


async def test_the_server_name_is_found_however_the_hello_is_split_and_no_byte_is_lost():
    hello = client_hello("a.test")
    records = b"".join(
        hello[:3] + len(hello[at : at + 9]).to_bytes(2) + hello[at : at + 9] for at in range(5, len(hello), 9)
    )
    for sent, name in (
        (hello, "a.test"),
        (records, "a.test"),
        (b"GET /", None),
        (b"\x16" * 99, None),
        (client_hello(None), None),
    ):
        ours, theirs = socket.socketpair()
        with SocketStream(ours) as stream, theirs:
            peeking = asyncio.create_task(peek_server_name(stream))
            for at in range(0, len(sent), 40):
                theirs.send(sent[at : at + 40])
                await asyncio.sleep(0)
            theirs.shutdown(socket.SHUT_WR)
            assert await peeking == name
            assert await stream.read_exactly(len(sent)) == sent


@pytest.mark.parametrize(
    "before", [b"\x15\x03\x01\x00\x02\x01\x5a", b"\x14\x03\x03\x00\x01\x01", b"\x16\x03\x01\0\0", b""]
)
@pytest.mark.parametrize("name", [b"a.test", b"\xe9.test"])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
async def test_a_hello_behind_another_record_or_with_an_odd_name_is_read_or_refused(before, name):
    ours, theirs = socket.socketpair()
    with SocketStream(ours) as stream, theirs, suppress(UnreadableHello):
        theirs.sendall(before + client_hello("a.test").replace(b"a.test", name))
        theirs.shutdown(socket.SHUT_WR)
        assert await peek_server_name(stream) == name.decode("latin-1")


def test_a_request_with_a_secret_asks_for_no_compression_that_the_mask_cannot_read():
    headers = [(b"X-Key", b"<a>"), (b"Sec-WebSocket-Extensions", b"permessage-deflate")]
    filled, _ = inject_secrets([Secret([], b"x-key", b"<a>", b"value")], headers)
    assert filled == [(b"X-Key", b"value"), (b"Accept-Encoding", b"identity")]


def joined(window_bytes):
    """Gives the far sockets of one stream between two ends, and the accepting end."""
    loop, ends = asyncio.get_running_loop(), []
    (near, far), (other_near, other_far) = socket.socketpair(), socket.socketpair()
    for peer in (1, 0):
        ends.append(
            streams.Streams(
                loop,
                lambda message, peer=peer: loop.call_soon(ends[peer].receive, message),
                lambda: 0,
                lambda number, _: ends[1].add(number, other_near).grant(),
                window_bytes,
            )
        )
    ends[0].add(1, near).offer(0)
    return SocketStream(far), SocketStream(other_far), ends


async def test_a_stream_carries_both_ways_at_once_and_ends_each_way_apart():
    async def talk(stream, data):
        async def send():
            await stream.write(data)
            await stream.end()

        sending, received = asyncio.create_task(send()), b""
        while piece := await stream.read():
            received += piece
        await sending
        return received

    first, second, ends = joined(4096)
    short, long = random.Random(0).randbytes(1000), random.Random(1).randbytes(1 << 20)
    with first, second:
        assert await asyncio.gather(talk(first, short), talk(second, long)) == [long, short]
    assert [end.open for end in ends] == [{}, {}]


@pytest.mark.parametrize(
    "messages",
    [
        [[streams.DATA, 1, bytes(4096)]],
        [[streams.END, 1], [streams.DATA, 1, b"late"]],
        [[streams.OPEN, 1, 0]],
        [[streams.DATA, 1, "text"]],
        [[streams.CREDIT, [], 1]],
        [[99]],
        # Nobody reads, and credit for these never comes back.
        [[streams.DATA, 1, b"x"]] * 100_000,
    ],
    ids=range(7),
)
async def test_an_end_that_breaks_the_rules_is_caught(messages):
    first, second, ends = joined(4096)
    while not ends[1].open:
        await asyncio.sleep(0)
    with first, second, pytest.raises(ProtocolError):
        for message in messages:
            ends[1].receive(message)
    for end in ends:
        for stream in list(end.open.values()):
            stream.reset(tell=False)
