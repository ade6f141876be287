"""Finds records, and formats them for a person."""

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path

from vmpool.audit import chain
from vmpool.audit.chain import Record
from vmpool.text import printable

_HIDDEN = ("seq", "time", "type", "hash", "call", "signature", "key", "head", "previous")
_FIRST_SHOWN = ("method", "rule", "verdict", "outcome", "subject")


def latest(directory: Path) -> Iterator[Record]:
    """Yields all records, newest first."""
    return (record for path in reversed(chain.files_in(directory)) for record, _ in chain.last_records(path))


def tail(directory: Path, count: int, follow: bool) -> Iterator[Record]:
    """Yields the last `count` records, oldest first. With `follow`, it goes on to yield new ones for ever."""
    newest = list(itertools.islice(latest(directory), max(count, 1)))
    yield from reversed(newest[:count])
    seq = newest[0]["seq"] if newest else 0
    while follow:
        time.sleep(0.2)
        fresh = list(_after(directory, seq))
        yield from reversed(fresh)
        seq = fresh[0]["seq"] if fresh else seq


def _after(directory: Path, seq: int) -> Iterator[Record]:
    return itertools.takewhile(lambda record: record["seq"] > seq, latest(directory))


def of_sandbox(directory: Path, sandbox: str) -> Iterator[Record]:
    """Yields a sandbox's records, oldest first.

    They include the calls that made it, which began before it had an id.
    """

    def containing(words: set[bytes]) -> Iterator[Record]:
        lines = (line for _, _, line in chain.lines_in(directory) if any(word in line for word in words))
        return filter(None, map(chain.parse, lines))

    own = json.dumps(sandbox).encode()
    starts = [
        record for record in containing({own}) if record["type"] == "start" and record["sandbox"] == sandbox
    ]
    calls = {str(record["call"]) for record in starts if "call" in record}
    for record in containing({own, *(call.encode() for call in calls)}):
        if record.get("sandbox") == sandbox or (record.get("call") in calls and record["type"] != "start"):
            yield record


def in_words(record: Record, leave_out: tuple[str, ...] = ()) -> str:
    """Formats a record as one line for a person, without the fields in `leave_out`."""

    def shown(value: object) -> str:
        is_word = isinstance(value, str) and value.isprintable() and value and not set(value) & set(' "=')
        return str(value) if is_word else json.dumps(value, ensure_ascii=False)

    lead = [shown(record[key]) for key in _FIRST_SHOWN if key in record]
    hidden = (*_HIDDEN, *_FIRST_SHOWN, *leave_out)
    rest = [f"{key}={shown(value)}" for key, value in record.items() if key not in hidden]
    return printable(" ".join([record["time"], f"{record['type']:10}", *lead, *rest]), 4000)
