"""Gives a shell its script so that the script does not show among the processes.

`pkill -f server.py; python server.py` would otherwise match, and end, the shell that runs it.
"""

from __future__ import annotations

import os
import re
from typing import BinaryIO

_MAX_ARGUMENT_BYTES = 120 << 10
# With `$(` or a backtick in double quotes, the shell runs more than one program.
_WORDS = rb"""(?:[^'"\\;&|<>()`\n]|\\.|'[^']*'|"(?:[^"\\`$]|\\.|\$(?!\())*")*"""
_ONE_PROGRAM = re.compile(rb"(?:(?:cd|export) %s(?:&&|;) *)?%s" % (_WORDS, _WORDS), re.DOTALL)


def may_be_an_argument(script: bytes, shell: str) -> bool:
    """Tells whether a script can follow `-c`.

    bash replaces itself with a script's only program. That one then gets the signals, and hides the script.
    """
    if len(script) > _MAX_ARGUMENT_BYTES:
        return False
    return not shell.endswith("bash") or bool(_ONE_PROGRAM.fullmatch(script.strip()))


def as_a_file(script: bytes) -> BinaryIO:
    """Returns an open file in memory that holds the script."""
    file = open(os.memfd_create("script"), "w+b")  # noqa: SIM115
    file.write(script)
    file.seek(0)
    return file


def reading_from(fd: int, shell: str) -> bytes:
    """Returns the argument of `-c` that runs the script in an open file."""
    if not shell.endswith("bash"):
        return b'eval "$(cat <&%d)"' % fd
    return b'IFS= read -rd "" -u %d BASH_EXECUTION_STRING; exec %d<&-; eval "$BASH_EXECUTION_STRING"' % (
        fd,
        fd,
    )
