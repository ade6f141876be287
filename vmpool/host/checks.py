"""Gives `vmpool doctor` and the runtimes one shape for a check of the host."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Check(NamedTuple):
    """Holds the outcome of looking at one setting."""

    name: str
    well: str
    """What to say if all is well."""
    problem: str | None
    """The problem in its first sentence, and the remedy after it."""


def check(name: str, is_wrong: object, well: str, problem: str) -> Check:
    """Returns a check that has its problem only if `is_wrong` is true."""
    return Check(name, well, problem if is_wrong else None)


def read_setting(path: Path) -> str:
    """Reads a file of /proc or /sys, and returns the empty text if this kernel lacks it."""
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
