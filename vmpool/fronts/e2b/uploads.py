"""Takes the files out of a request's body as it arrives."""

import asyncio
import re
import zlib
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from vmpool.fronts.e2b.failures import Failure

Blocks = AsyncIterator[bytes]

_PIECE_BYTES = 256 << 10
_STEP_BYTES = 64 << 10
_MAX_HEAD_BYTES = 32 << 10
_FILE_NAME = re.compile(rb'; *filename=(?:"(.*)"|([^;" ]+))', re.IGNORECASE)
_ESCAPE = re.compile(rb'%(22|[01][0-9A-F])|\\([\\"])')


async def unzipped(blocks: Blocks) -> Blocks:
    """Decompresses gzip as it arrives, in pieces of bounded size."""
    unzip = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        async for block in blocks:
            while block:
                if unzip.eof:
                    unzip = zlib.decompressobj(16 + zlib.MAX_WBITS)
                yield unzip.decompress(block, _PIECE_BYTES)
                block = unzip.unused_data if unzip.eof else unzip.unconsumed_tail
                # A small block may hold very much, or very many empty members.
                await asyncio.sleep(0)
        yield unzip.flush()
    except zlib.error as error:
        raise Failure(400, f"The body is not gzip ({error}).") from None
    if not unzip.eof:
        raise Failure(400, "The gzip body is cut short.")


class Form:
    """Parses multipart/form-data. Each part must be read to its end before the next."""

    def __init__(self, content_type: str, blocks: Blocks) -> None:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise Failure(400, "The Content-Type names no boundary.")
        self._blocks = blocks
        self._unparsed = b""
        self._events: deque[tuple[str, bytes]] = deque()
        callbacks: Any = {
            "on_header_value": lambda data, start, end: self._events.append(("head", data[start:end])),
            "on_header_end": lambda: self._events.append(("head", b"\n")),
            "on_headers_finished": lambda: self._events.append(("part", b"")),
            "on_part_data": lambda data, start, end: self._events.append(("data", data[start:end])),
            "on_part_end": lambda: self._events.append(("part end", b"")),
            "on_end": lambda: self._events.append(("end", b"")),
        }
        self._parser = MultipartParser(boundary, callbacks)

    async def files(self) -> AsyncIterator[tuple[bytes, Blocks]]:
        """Yields each file's name, which is its whole path, and its content."""
        head = bytearray()
        while (event := await self._next())[0] != "end":
            if event[0] == "head":
                head += event[1]
            if len(head) > _MAX_HEAD_BYTES:
                raise Failure(400, "A part's headers are too long.")
            if event[0] == "part":
                if named := _FILE_NAME.search(head):
                    yield _ESCAPE.sub(_unescaped, named[1] or named[2] or b""), self._content()
                head.clear()

    async def _content(self) -> Blocks:
        while (event := await self._next())[0] == "data":
            yield event[1]

    async def _next(self) -> tuple[str, bytes]:
        while not self._events:
            if not self._unparsed:
                if (block := await anext(self._blocks, None)) is None:
                    raise Failure(400, "The form is cut short.")
                self._unparsed = block
            # The parser is slow on all but a file's content, so others get a turn between its steps.
            step, self._unparsed = self._unparsed[:_STEP_BYTES], self._unparsed[_STEP_BYTES:]
            await asyncio.sleep(0)
            try:
                self._parser.write(step)
            except FormParserError as error:
                raise Failure(400, f"The form is malformed ({error}).") from None
        return self._events.popleft()


def _unescaped(match: re.Match[bytes]) -> bytes:
    return match[2] or bytes.fromhex(match[1].decode())
