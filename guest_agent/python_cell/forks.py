"""Slows a fork bomb down to a pace at which the agent can stop it.

Under gVisor each fork of the interpreter takes some 7 MiB, and the agent gets no more CPU than any other
process. At full speed the sandbox would be past the host's limit before the agent had run once.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

_FEW_PROCESSES = 12
_PAUSE_PER_PROCESS_S = 0.03
_MANY_FORKS = 32

_is_a_fork = False
_forks = 0


def pace_forks_of_forks() -> None:
    """Makes a forked child wait before it forks in turn, the longer the more processes there are."""
    os.register_at_fork(before=_wait, after_in_child=_note_fork)


def reap_after_a_bomb(has_failed: bool) -> None:
    """Begins a cell. If the last one failed after many forks, its dead children still fill the limit."""
    global _forks
    if has_failed and _forks > _MANY_FORKS:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    _forks = 0


def _note_fork() -> None:
    global _is_a_fork
    _is_a_fork = True


def _wait() -> None:
    global _forks
    _forks += 1
    if _is_a_fork:
        with suppress(OSError):
            count = sum(map(str.isdigit, os.listdir("/proc")))
            time.sleep(_PAUSE_PER_PROCESS_S * count if count > _FEW_PROCESSES else 0)
