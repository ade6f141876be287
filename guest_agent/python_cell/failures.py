"""Describes an exception as the cell's author would want to read it."""

from __future__ import annotations

import os
import traceback
import warnings
from typing import Any

_OWN_DIR = os.path.dirname(__file__)


def hide_own_frames_in_warnings() -> None:
    """Leaves the place out of a warning that a library gives while the interpreter renders a display."""
    plain = warnings.formatwarning

    def format_warning(message: Any, category: Any, filename: str, *place: Any, **options: Any) -> str:
        if filename.startswith(_OWN_DIR):
            return f"{category.__name__}: {message}\n"
        return plain(message, category, filename, *place, **options)

    warnings.formatwarning = format_warning


def exit_code(error: BaseException | None) -> int:
    """Returns the status with which a script would exit after this error."""
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        return error.code or 0
    return 0 if error is None else 1


def describe(error: BaseException | None) -> tuple[dict[str, Any] | None, str]:
    """Gives the error's fields and its traceback. `sys.exit(0)` is no error."""
    if error is None or (isinstance(error, SystemExit) and not exit_code(error)):
        return None, ""
    try:
        message = str(error)
    except BaseException:
        message = "(the exception cannot be turned into text)"
    kind = "exception"
    if isinstance(error, (SystemExit, MemoryError)):
        kind = "exit" if isinstance(error, SystemExit) else "out_of_memory"
    fields = {
        "kind": kind,
        "name": type(error).__name__,
        "message": message[:10_000],
        "exit_code": exit_code(error),
    }
    try:
        return fields, "" if kind == "exit" else _format(error)
    except BaseException:
        return fields, ""


def _format(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        current = pending.pop()
        frames = list(current.stack)
        # What lies between the runner and the cell's first frame, such as an event loop, is not the user's.
        if frames and frames[0].filename.startswith(_OWN_DIR):
            in_cell = [frame.filename.startswith("<cell ") for frame in frames]
            frames = frames[in_cell.index(True) :] if any(in_cell) else []
        current.stack[:] = [frame for frame in frames if not _is_machinery(frame.filename)]
        linked = (current.__cause__, current.__context__, *(getattr(current, "exceptions", None) or ()))
        pending += [other for other in linked if other]
    return "".join(summary.format())


def _is_machinery(filename: str) -> bool:
    return filename.startswith(_OWN_DIR) or "/IPython/core/" in filename or filename == "<magic>"
