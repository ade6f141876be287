"""Replaces text in a file's bytes, and changes nothing else: not its line ends, nor its encoding."""

import codecs
import re
from collections.abc import Iterator

from vmpool.fronts.mcp.backend import Declined

_UTF_16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_LINE_END = re.compile("\r?\n")
_MAX_NAMED_LINES = 10


def utf_16_codec(data: bytes) -> str | None:
    """Names the codec of a file that begins with UTF-16's byte order mark."""
    return _UTF_16.get(data[:2])


def edit(data: bytes, old: str, new: str, everywhere: bool, most_bytes: int) -> tuple[bytes, list[int]]:
    """Returns the new content and the lines on which `old` began, or raises Declined."""
    codec = utf_16_codec(data) or "utf-8"
    errors = "surrogateescape" if codec == "utf-8" else "surrogatepass"
    try:
        text = data.decode(codec, errors)
    except UnicodeDecodeError:
        raise Declined("The file is not text. Change it with run_code.") from None
    if not (old + new).isascii() and re.search("[\udc80-\udcff]", text) and codec == "utf-8":
        raise Declined(
            "The file is not UTF-8, so only ASCII can be edited in it. Convert it with iconv first."
        )
    has_only_returns = "\r" in text and "\n" not in text
    if has_only_returns:
        text = text.replace("\r", "\n")
    plain, old, new = (part.replace("\r\n", "\n") for part in (text, old, new))
    pieces = _split_at(plain, old, everywhere)
    if len(plain) + (len(pieces) - 1) * (len(new) - len(old)) > most_bytes:
        raise Declined("The file would grow too large for this tool. Change it with run_code.")
    edited = "".join(_with_line_ends(text, pieces, old, new))
    if has_only_returns:
        edited = edited.replace("\n", "\r")
    return edited.encode(codec, errors), list(_lines_between(pieces, old))


def _split_at(text: str, old: str, everywhere: bool) -> list[str]:
    if not old:
        raise Declined("`old` is empty. Give the text to replace, or use write_file for a whole file.")
    pieces = text.split(old)
    if len(pieces) == 1:
        raise Declined(f"Nothing was changed: `old` was not found in the file. {_hint(text, old)}")
    if not everywhere and text.find(old) != text.rfind(old):
        lines = name_lines(list(_lines_between(pieces, old)))
        raise Declined(
            f"Nothing was changed: `old` is not unique. It occurs {max(2, len(pieces) - 1)} times, "
            f"at {lines}. Give more of the text around it, or set all."
        )
    return pieces


def _hint(text: str, old: str) -> str:
    if old.strip() and "".join(old.split()) in "".join(text.split()):
        return "It differs only in spaces, tabs or line breaks. Copy it from read_file."
    first = old.strip().partition("\n")[0]
    if first and first in text:
        line = text.count("\n", 0, text.index(first)) + 1
        return f"Its first line is at line {line}, and what follows differs. Read the file again."
    return "Read the file again."


def _with_line_ends(original: str, pieces: list[str], old: str, new: str) -> Iterator[str]:
    """Gives every line that stays its own end, and each new line the end of the line that it replaces."""
    ends = _LINE_END.findall(original) or ["\n"]
    used = 0
    for number, piece in enumerate(pieces):
        if number:
            yield new.replace("\n", ends[min(used, len(ends) - 1)])
            used += old.count("\n")
        *lines, rest = piece.split("\n")
        yield from map(str.__add__, lines, ends[used : used + len(lines)])
        yield rest
        used += len(lines)


def _lines_between(pieces: list[str], old: str) -> Iterator[int]:
    line = 1
    for piece in pieces[:-1]:
        line += piece.count("\n")
        yield line
        line += old.count("\n")


def name_lines(lines: list[int]) -> str:
    """Words the first few of some line numbers."""
    distinct = list(dict.fromkeys(lines))
    named = ", ".join(map(str, distinct[:_MAX_NAMED_LINES]))
    if len(distinct) > _MAX_NAMED_LINES:
        return f"lines {named} and more"
    return f"line {named}" if len(distinct) == 1 else f"lines {named}"
