import pytest
from hypothesis import given
from hypothesis import strategies as st

from guest_agent import protocol
from guest_agent.protocol import FrameReader, ProtocolError, frame, greeting
from tests.support.chunks import cuts, pieces

OLD, NEW = b"oldepoch", b"newepoch"
HELLO = [protocol.HELLO, [1]]

values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=8,
)
messages = st.builds(lambda kind, fields: [kind, *fields], st.integers(1, 9), st.lists(values, max_size=4))


def read(reader, stream, cuts=()):
    return [message for piece in pieces(stream, cuts) for message in reader.feed(piece)]


@given(st.lists(messages, max_size=5), cuts, st.sampled_from([None, NEW]))
@pytest.mark.slow
def test_messages_come_out_the_same_however_the_stream_is_cut(sent, cuts, known_epoch):
    stream = greeting(NEW, HELLO) + b"".join(frame(NEW, message) for message in sent)
    assert read(FrameReader(known_epoch), stream, cuts) == [HELLO, *sent]


@given(messages, st.integers(0, 10_000), messages, cuts)
def test_the_agent_drops_a_half_sent_frame_and_follows_the_next_greeting(torn, length, following, cuts):
    half = frame(OLD, torn)[: length % len(frame(OLD, torn))]
    stream = (
        greeting(OLD, HELLO)
        + half
        + bytes(protocol.PADDING_BYTES)
        + greeting(NEW, HELLO)
        + frame(NEW, following)
    )
    assert read(FrameReader(), stream, cuts) == [HELLO, HELLO, following]


@given(st.binary(), st.lists(messages, max_size=3), cuts)
def test_the_host_skips_all_that_precedes_its_own_greeting(noise, stale, cuts):
    earlier = noise + greeting(OLD, HELLO) + b"".join(frame(OLD, message) for message in stale)
    assert read(FrameReader(NEW), earlier + greeting(NEW, HELLO), cuts) == [HELLO]


@given(st.binary(min_size=1, max_size=60))
def test_any_bytes_in_a_frame_give_a_message_or_a_protocol_error(body):
    stream = greeting(NEW, HELLO) + len(body).to_bytes(4, "big") + body + NEW
    try:
        _, message = read(FrameReader(NEW), stream)
    except ProtocolError:
        return
    assert type(message[0]) is int


def test_frames_of_an_older_epoch_are_dropped():
    assert read(FrameReader(), greeting(NEW, HELLO) + frame(OLD, [1]) + frame(NEW, [2])) == [HELLO, [2]]


def test_an_oversized_frame_is_refused_at_its_length():
    with pytest.raises(ProtocolError, match=str(protocol.MAX_FRAME_BYTES)):
        read(FrameReader(NEW), greeting(NEW, HELLO) + (protocol.MAX_FRAME_BYTES + 1).to_bytes(4, "big"))
    with pytest.raises(ProtocolError, match="above the limit"):
        frame(NEW, [1, bytes(protocol.MAX_FRAME_BYTES)])
