"""Gathers the output of a cell or a command, in bounded memory, whatever the guest sends."""

from collections import defaultdict
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import cast

from guest_agent.excerpt import Excerpt
from guest_agent.layout import JSON_PART, LAST_PART
from guest_agent.protocol import MAX_DISPLAY_BYTES, MAX_DISPLAYS, ProtocolError
from vmpool import limits
from vmpool.agent.replies import EVENT, parse_record
from vmpool.rpc.long_text import LongText
from vmpool.rpc.requests import Collecting
from vmpool.service.api.context import Context, Emit
from vmpool.text import decoded

_LIVE = ("stdout", "stderr")
_TEXT = (*_LIVE, "value", "traceback")
MAX_EVENT_BYTES = 8 << 20
_LEAST_BYTES = 128 << 10
"""Up to this, a stream is never cut for a quota, and is decoded at one go."""
_END_BYTES = 4000
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def _is_text(mime_type: str) -> bool:
    return mime_type.startswith("text/") or mime_type.endswith(("json", "xml", "javascript"))


class Collector:
    """Keeps the start and the end of each stream, and passes output on to a caller who follows along."""

    def __init__(self, context: Context, request: Collecting, emit: Emit | None = None) -> None:
        wanted = request.max_output_bytes
        self.limit = limits.DEFAULT_OUTPUT_BYTES if wanted is None else wanted
        self.is_over_quota = False
        self._context = context
        self._emit = (emit or context.emit) if request.stream else None
        self._emit_progress = emit or context.emit
        self._excerpts = defaultdict[str, Excerpt](partial(Excerpt, self.limit))
        self._displays: dict[str, bytearray] = {}
        self._display_bytes = 0
        self._event_bytes = 0
        self.events: list[tuple[str, bytes]] = []

    def add(self, stream: str, data: bytes | int) -> Awaitable[None] | None:
        """Takes one record of output. It returns something to await while the caller is behind."""
        if stream in _TEXT:
            self._keep(self._excerpts[stream], data)
            if self._emit and stream in _LIVE and isinstance(data, bytes):
                return self._emit(stream, data)
        elif isinstance(data, int):
            raise ProtocolError("a gap in a stream that has none")
        elif stream == "count" and self._emit and len(data) <= 18 and data.isdigit():
            return self._emit(stream, int(data))
        elif stream == "progress" and self._context.for_a_model and len(data) <= 200:
            return self._emit_progress(stream, data)
        elif stream == "events":
            self._event_bytes += len(data) + 128
            self.events.append(parse_record(EVENT, data))
        elif stream.startswith("display:") and stream.count(":") >= 2:
            self._display_bytes += len(data)
            self._context.charge.add(len(data))
            if self._emit and stream.endswith(f":{LAST_PART}"):
                return self._pass_display_on(self._emit, is_value=data == b"value")
            self._displays.setdefault(stream, bytearray()).extend(data)
        else:
            raise ProtocolError("output on an unknown stream")
        too_many = len(self._displays) > MAX_DISPLAYS or self._display_bytes > MAX_DISPLAY_BYTES
        if too_many or self._event_bytes > MAX_EVENT_BYTES:
            raise ProtocolError("more displays or events than the limit")
        return None

    def _keep(self, excerpt: Excerpt, data: bytes | int) -> None:
        before = len(excerpt)
        excerpt.add(data)
        if (
            not self._context.charge.add(len(excerpt) - before)
            and _LEAST_BYTES < len(excerpt) < excerpt.limit
        ):
            excerpt.limit, self.is_over_quota = len(excerpt), True

    def _pass_display_on(self, emit: Emit, is_value: bool) -> Awaitable[None] | None:
        bundles = self.displays(whole=True)
        self._displays.clear()
        return emit("display", {"bundle": bundles[-1], "is_value": is_value}) if bundles else None

    def text(self, stream: str) -> str:
        """Returns what is kept of a stream."""
        return self._as_text(self._excerpts[stream].parts()) if stream in self._excerpts else ""

    def complaints(self) -> str:
        """Returns the end of stderr, where programs say why they failed."""
        if not (excerpt := self._excerpts.get("stderr")):
            return ""
        return decoded(bytes(excerpt.head[-_END_BYTES:] + excerpt.tail[-_END_BYTES:])[-_END_BYTES:])

    def _as_text(self, parts: list[bytes | bytearray], whole: bool = False) -> str:
        if self._context.takes_long_text and not whole and sum(map(len, parts)) > _LEAST_BYTES:
            # Nothing reads a result's texts before the front sends them.
            return cast(str, LongText(parts))
        return decoded(b"".join(parts))

    def take_json(self) -> str | None:
        """Takes out the display that carries the cell's value as data, and returns its text."""
        stream = next((stream for stream in self._displays if stream.endswith(f":{JSON_PART}")), None)
        return self._as_text([self._displays.pop(stream)]) if stream else None

    def in_characters(self, stream: str, offsets: Sequence[int]) -> list[int]:
        """Turns rising offsets into a whole stream's bytes into offsets into what `text` gives.

        It does not decode, which is slow. So each stray continuation byte moves an offset back by one.
        """
        if not (excerpt := self._excerpts.get(stream)):
            return [0] * len(offsets)
        kept = b"".join(excerpt.parts())
        tail_begins, counted, count, found = len(excerpt.head) + excerpt.dropped, 0, 0, []
        for offset in offsets:
            if offset > len(excerpt.head):
                offset = len(kept) - len(excerpt.tail) + max(0, offset - tail_begins)
            count += len(kept[counted:offset].translate(None, _CONTINUATION_BYTES))
            counted = max(counted, offset)
            found.append(count)
        return found

    @property
    def truncated(self) -> bool:
        return any(excerpt.dropped for excerpt in self._excerpts.values())

    def displays(self, whole: bool = False) -> list[dict[str, str | bytes]]:
        """Returns each display as its data by MIME type. With `whole`, every text is a real string."""
        bundles: dict[str, dict[str, str | bytes]] = {}
        for stream, data in self._displays.items():
            _, index, mime_type = stream.split(":", 2)
            content = self._as_text([data], whole) if _is_text(mime_type) else bytes(data)
            bundles.setdefault(index, {})[mime_type] = content
        return list(bundles.values())
