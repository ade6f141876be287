"""Output on its way from a pipe, through the agent's excerpt or stream, to the daemon's and the client's."""

import re

from hypothesis import given
from hypothesis import strategies as st

from guest_agent.excerpt import Excerpt
from guest_agent.output import Output
from guest_agent.task import Task
from tests.support.chunks import cuts, pieces
from vmpool.client import calls
from vmpool.rpc.requests import Collecting
from vmpool.service.api.collector import Collector
from vmpool.service.api.context import Context

texts = st.text("aé語🙂\n", max_size=120)
limits = st.integers(0, 200)


class Relay(Task):
    def __init__(self, collector, stream):
        super().__init__("relay", {"keep_bytes": collector.limit, "stream": stream, "save": False})
        self._collector = collector

    def emit(self, stream, data):
        if data:
            self._collector.add(stream, data)

    def _finished(self):
        pass


def captured(data, cuts, limit, stream, emit=lambda *_: None):
    collector = Collector(
        Context(None, emit, None, "test"), Collecting(max_output_bytes=limit, stream=stream)
    )
    output = Output(Relay(collector, stream))
    for piece in pieces(data, cuts):
        output.write("stdout", piece)
    output.finish({})
    return collector


@given(texts, cuts, limits, st.booleans())
def test_text_is_whole_or_keeps_its_ends_with_an_exact_count(text, cuts, limit, stream):
    collector = captured(text.encode(), cuts, limit, stream)
    assert collector.truncated == (len(text.encode()) > limit)
    if not collector.truncated:
        assert collector.text("stdout") == text
        return
    head, count, tail = re.split(r"\n\[\.\.\. (\d+) bytes cut \.\.\.\]\n", collector.text("stdout"))
    assert text.startswith(head)
    assert text.endswith(tail)
    kept = len((head + tail).encode())
    assert kept + int(count) == len(text.encode())
    assert limit - 6 <= kept <= limit


@given(st.binary(max_size=200), cuts)
def test_any_bytes_decode_as_if_they_had_come_at_once(data, cuts):
    streamed = []
    call = calls.run_command(calls.SandboxAddress("sb"), "", on_output=lambda _, text: streamed.append(text))
    collector = captured(data, cuts, 200, True, call.on_event)
    for event in call.closing_events:
        call.on_event(*event)
    assert "".join(streamed) == collector.text("stdout") == data.decode(errors="replace")


@given(st.lists(st.binary(max_size=50) | st.integers(1, 50)), limits)
def test_an_excerpt_never_holds_more_than_its_limit(additions, limit):
    excerpt = Excerpt(limit)
    for addition in additions:
        excerpt.add(addition)
        assert len(excerpt) <= limit
    assert len(excerpt) + excerpt.dropped == sum(
        item if isinstance(item, int) else len(item) for item in additions
    )
