"""Encodes records as chained lines, and reads the files that hold them."""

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
    """Returns the time now as a record has it: UTC, to the millisecond."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _digest(previous: str, body: bytes) -> str:
    return hashlib.sha256(previous.encode() + body).hexdigest()


def link(previous: str, record: Record) -> tuple[bytes, str]:
    """Encodes a record to follow the hash `previous`. Returns the line, which is all ASCII, and its hash."""
    body = _encode(record).encode()[:-1]
    own = _digest(previous, body)
    return body + _ENDING % own.encode(), own


def follows(previous: str, line: bytes) -> bool:
    """Returns whether a line's hash fits its content and the hash before it."""
    return line[-_ENDING_BYTES:] == _ENDING % _digest(previous, line[:-_ENDING_BYTES]).encode()


def parse(line: bytes) -> Record | None:
    """Returns the record in a line, or None if the line is torn or is no record."""
    with suppress(ValueError, RecursionError):
        match record := json.loads(line):
            case {"seq": int(), "time": str(), "type": str(), "hash": str()} if line.endswith(b"\n"):
                return dict(record)
    return None


def file_for(directory: Path, first: int) -> Path:
    """Returns the path of the file that starts with record number `first`."""
    return directory / f"{first:015}.jsonl"


def files_in(directory: Path) -> list[Path]:
    """Returns the log's files, oldest first."""
    return sorted(directory.glob("[0-9]" * 15 + ".jsonl"))


def lines_in(directory: Path) -> Iterator[tuple[Path, int, bytes]]:
    """Yields every line of the log, oldest first, after its file and its line number."""
    for path in files_in(directory):
        # Retention may have removed it since.
        with suppress(FileNotFoundError), path.open("rb") as lines:
            yield from ((path, number, line) for number, line in enumerate(lines, 1))


def last_records(path: Path) -> Iterator[tuple[Record, bytes]]:
    """Yields a file's records with their lines, newest first."""
    with path.open("rb") as file:
        end, rest = file.seek(0, 2), b""
        while end:
            start = file.seek(max(0, end - (256 << 10)))
            lines = (file.read(end - start) + rest).splitlines(keepends=True)
            # The block's first line may begin in the block before it.
            rest = lines.pop(0) if start else b""
            end = start
            yield from ((record, line) for line in reversed(lines) if (record := parse(line)))
