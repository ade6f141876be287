"""One record as a line, and the files that hold the lines."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

VERSION = 1
FIRST_HASH = "0" * 64
Record = dict[str, Any]

_ENDING = b',"hash":"%s"}\n'
_ENDING_BYTES = len(_ENDING % FIRST_HASH.encode())
_encode = json.JSONEncoder(separators=(",", ":")).encode


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _digest(previous: str, body: bytes) -> str:
    return hashlib.sha256(previous.encode() + body).hexdigest()


def link(previous: str, record: Record) -> tuple[bytes, str]:
    """Gives the line, which is all ASCII, and its hash."""
    body = _encode(record).encode()[:-1]
    own = _digest(previous, body)
    return body + _ENDING % own.encode(), own


def follows(previous: str, line: bytes) -> bool:
    return line[-_ENDING_BYTES:] == _ENDING % _digest(previous, line[:-_ENDING_BYTES]).encode()


def parse(line: bytes) -> Record | None:
    with suppress(ValueError, RecursionError):
        match record := json.loads(line):
            case {"seq": int(), "time": str(), "type": str(), "hash": str()} if line.endswith(b"\n"):
                return dict(record)
    return None


def file_for(directory: Path, first: int) -> Path:
    return directory / f"{first:015}.jsonl"


def files_in(directory: Path) -> list[Path]:
    """Oldest first."""
    return sorted(directory.glob("[0-9]" * 15 + ".jsonl"))


def lines_in(directory: Path) -> Iterator[tuple[Path, int, bytes]]:
    for path in files_in(directory):
        # Retention may have removed it since.
        with suppress(FileNotFoundError), path.open("rb") as lines:
            yield from ((path, number, line) for number, line in enumerate(lines, 1))


def last_records(path: Path) -> Iterator[tuple[Record, bytes]]:
    """Newest first, with their lines."""
    with path.open("rb") as file:
        end, rest = file.seek(0, 2), b""
        while end:
            start = file.seek(max(0, end - (256 << 10)))
            lines = (file.read(end - start) + rest).splitlines(keepends=True)
            end, rest = start, lines.pop(0) if start else b""
            yield from ((record, line) for line in reversed(lines) if (record := parse(line)))
