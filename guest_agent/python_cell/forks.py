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
_LONGER_WHEN_MEMORY_IS_SHORT = 10

_is_a_fork = False
_was_interrupted = False
_forks = 0


def pace_forks_of_forks() -> None:
    """Makes a forked child wait before it forks in turn, the longer the more processes there are.

    Once many processes hold half of the memory, the interpreter waits too, and its children wait much longer.
    """
    os.register_at_fork(before=_wait, after_in_child=_note_fork)


def reap_after_a_bomb(has_failed: bool) -> None:
    """Begins a cell. If the last one failed after many forks, its dead children still fill the limit."""
    global _forks, _was_interrupted
    if has_failed and _forks > _MANY_FORKS:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    _forks, _was_interrupted = 0, False


def _note_fork() -> None:
    global _is_a_fork, _was_interrupted
    _is_a_fork, _was_interrupted = True, False


def _wait() -> None:
    global _forks, _was_interrupted
    _forks += 1
    if _was_interrupted or not (_is_a_fork or _forks > _MANY_FORKS):
        return
    try:
        if _is_a_fork and (count := _count_processes()) > _FEW_PROCESSES:
            time.sleep(_PAUSE_PER_PROCESS_S * count)
        # Only now, since the others that waited may have forked meanwhile.
        if _memory_is_short() and (count := _count_processes()) > _MANY_FORKS:
            time.sleep(_PAUSE_PER_PROCESS_S * count * (_LONGER_WHEN_MEMORY_IS_SHORT if _is_a_fork else 1))
    except KeyboardInterrupt:
        # Python drops what a fork's hook raises, so the agent's next try must find the cell elsewhere.
        _was_interrupted = True
    except OSError:
        pass


def _count_processes() -> int:
    return sum(map(str.isdigit, os.listdir("/proc")))


def _memory_is_short() -> bool:
    return 2 * os.sysconf("SC_AVPHYS_PAGES") < os.sysconf("SC_PHYS_PAGES")
