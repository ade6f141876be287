"""Reads a text file in pages that fit a model's context."""

from collections.abc import Awaitable, Callable

from guest_agent.excerpt import continuation_bytes, whole_characters
from vmpool.fronts.mcp.backend import Declined
from vmpool.text import decoded, size

PAGE_BYTES = 16_000
_SEARCH_BLOCK_BYTES = 1 << 20
_MAX_SEARCHED_BYTES = 64 << 20

Read = Callable[[int, int], Awaitable[bytes]]
"""Takes an offset and a length."""


async def offset_of_line(read: Read, line: int) -> int:
    """Returns where a line begins, counting from 1."""
    offset, passed = 0, 0
    while passed < line - 1:
        if offset >= _MAX_SEARCHED_BYTES:
            raise Declined(f"Line {line} is not in the first {size(offset)}. Use `sed -n` with run_command.")
        if not (block := await read(offset, _SEARCH_BLOCK_BYTES)):
            break
        if passed + block.count(b"\n") >= line - 1:
            block = block[: len(block) - len(block.split(b"\n", line - 1 - passed)[-1])]
        passed += block.count(b"\n")
        offset += len(block)
    return offset


def page(data: bytes, offset: int, total: int, line: int | None, lines: int | None) -> list[str]:
    """Returns the text of a page, and the remarks on it. `data` reaches one byte past the page."""
    if not data:
        where = f"line {line}" if line else f"offset {offset}"
        raise Declined(f"Nothing at {where}: the file has {total} bytes.")
    end = whole_characters(data[:PAGE_BYTES]) if len(data) > PAGE_BYTES else len(data)
    if lines and data.count(b"\n", 0, end) >= lines:
        end = len(data) - len(data.split(b"\n", lines)[-1])
    elif line and end < len(data):
        end = data.rfind(b"\n", 0, end) + 1 or end
    shown = data[continuation_bytes(data) if offset else 0 : end]
    text = decoded(shown)
    if "\0" in text or text.count("\ufffd") > 0.3 * len(text):
        raise Declined(f"This is a binary file of {size(total)}. Inspect it with run_code.")
    notes = []
    if text.encode() != shown:
        notes.append("[Bytes that are not UTF-8 show as \ufffd. Writing this text back would lose them.]")
    if end < len(data) and line and text.endswith("\n"):
        following = line + text.count("\n")
        notes.append(f"[Lines {line} to {following - 1}. Read on with line={following}.]")
    elif end < len(data):
        notes.append(f"[Bytes {offset} to {offset + end} of {total}. Read on with offset={offset + end}.]")
    return [text, *notes]
