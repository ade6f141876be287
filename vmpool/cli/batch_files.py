"""Reads the programs of `vmpool batch`, and writes its results. Both are JSON Lines."""

import codecs
import hashlib
import io
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from vmpool import Program, ProgramResult, limits
from vmpool.errors import BadRequest
from vmpool.text import printable, size

_FIELDS = ("code", "language", "files", "stdin", "env", "timeout_s", "memory_mib", "id")
_MAX_LINE_CHARACTERS = 2 * limits.MAX_REQUEST_BYTES
_RESULT_START = b'{"line": '


class Entry(NamedTuple):
    """Holds one line of input."""

    line: int
    digest: str
    """A result carries it, so that a later run can tell that the input is the same."""
    id: object
    program: Program | BadRequest | None


def read_entries(file: io.BufferedReader, timeout_s: float | None) -> Iterator[Entry]:
    """Yields an entry for each line that is not blank. A bad line's program is its error."""
    # Windows PowerShell redirects into UTF-16.
    is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = io.TextIOWrapper(
        file, "utf-16" if is_wide else "utf-8", "surrogatepass" if is_wide else "surrogateescape"
    )
    number = 0
    while line := text.readline(_MAX_LINE_CHARACTERS):
        number += 1
        is_whole = len(line) < _MAX_LINE_CHARACTERS or line.endswith("\n")
        while not is_whole and (rest := text.readline(1 << 20)) and not rest.endswith("\n"):
            pass
        # Files that were joined have a byte order mark at the start of each part.
        if line := line.strip("\ufeff\x1a \t\n"):
            yield _entry(number, line, is_whole, timeout_s)


def _entry(number: int, line: str, is_whole: bool, timeout_s: float | None) -> Entry:
    digest = hashlib.sha256(line.encode(errors="surrogatepass")).hexdigest()[:16]
    try:
        if not is_whole:
            raise BadRequest(f"The line is longer than {size(_MAX_LINE_CHARACTERS)}.")
        fields = _fields(line)
    except BadRequest as error:
        return Entry(number, digest, None, error)
    own_id = fields.pop("id", None)
    if unknown := fields.keys() - _FIELDS:
        problem = f"There is no field `{printable(min(unknown), 40)}`. Use {', '.join(_FIELDS)}."
        return Entry(number, digest, own_id, BadRequest(problem))
    given = {name: value for name, value in {"timeout_s": timeout_s, **fields}.items() if value is not None}
    if "code" not in given:
        return Entry(number, digest, own_id, BadRequest("The line has no `code`."))
    return Entry(number, digest, own_id, Program(**given))


def _fields(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line.encode())
    except UnicodeError:
        raise BadRequest("The line is not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise BadRequest(f"The line is not JSON: {error.msg}, at column {error.colno}.") from None
    except (ValueError, RecursionError):
        raise BadRequest("The line is nested too deeply, or has too long a number.") from None
    if not isinstance(value, str | dict):
        raise BadRequest("A line must be an object with `code`, or a string of code.")
    return {"code": value} if isinstance(value, str) else value


def result_line(entry: Entry, verdict: str, done: ProgramResult) -> bytes:
    """Encodes a result, in ASCII, so that no program's output can steer a terminal."""
    failure = done.failure and {"error": type(done.failure).__name__, "message": str(done.failure)}
    fields = vars(done) | {"usage": done.usage and vars(done.usage), "failure": failure}
    about = {"line": entry.line, "id": entry.id, "verdict": verdict}
    return json.dumps({**about, **fields, "digest": entry.digest}).encode() + b"\n"


def open_results(path: str) -> BinaryIO:
    """Opens the file for the results, which no other run may be writing."""
    if os.path.exists(path) and not os.path.isfile(path):
        return open(path, "wb")
    file = open(path, "a+b")  # noqa: SIM115
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise BadRequest(f"Another `vmpool batch` is writing {printable(path)}.") from None
    return file


def skip_finished(results: BinaryIO, entries: Iterator[Entry]) -> Iterator[str]:
    """Takes from `entries` those that have a result, and yields their verdicts. It drops a torn last line."""
    if not results.readable():
        return
    results.seek(end := 0)
    for number, line in enumerate(results, 1):
        if not line.endswith(b"\n") and _RESULT_START.startswith(line[: len(_RESULT_START)]):
            results.truncate(end)
            return
        entry = next(entries, None)
        try:
            result = json.loads(line)
            is_its_own = entry and result["digest"] == entry.digest and isinstance(result["verdict"], str)
        except (ValueError, TypeError, KeyError):
            is_its_own = False
        if not is_its_own:
            where = f"Line {number} of {printable(results.name)}"
            raise BadRequest(f"{where} is no result for this input. Nothing was changed. Name another file.")
        end += len(line)
        yield result["verdict"]
