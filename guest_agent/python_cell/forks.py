"""Slows a fork bomb down to a pace at which the agent can stop it.

Under gVisor each fork of the interpreter takes some 8 MiB, and the agent gets no more CPU than any other
process. At full speed the sandbox would be past the host's limit before the agent had run once.
"""

from __future__ import annotations

import errno
import os
import time
from contextlib import suppress
from functools import wraps

_FEW_PROCESSES = 12
_PAUSE_PER_PROCESS_S = 0.03
_SHORT_OF_MEMORY_BELOW = 0.25
"""Memory is short when less than this share of it is available."""
_WAIT_FOR_MEMORY_S = 10


class ForkPacer:
    """Makes `os.fork` wait where many processes run. A cell's own forks wait only if memory is short too."""

    def __init__(self) -> None:
        self._is_a_fork = False
        self._forks = 0
        self._refusal: OSError | None = None
        # These are not counted, since under Firecracker they include dozens of kernel threads.
        self._older_pids = _pids()
        plain_fork = os.fork

        # Not `os.register_at_fork`: Python drops what its hooks raise, a time-out's interrupt included.
        @wraps(plain_fork)
        def fork() -> int:
            self._forks += 1
            self._wait()
            try:
                pid = plain_fork()
            except OSError as error:
                self._refusal = error
                raise
            self._is_a_fork |= pid == 0
            return pid

        os.fork = fork

    def was_refused(self, failure: BaseException | None) -> bool:
        """Tells whether a cell failed because it could not fork."""
        return failure is not None and failure is self._refusal

    def begin_cell(self, last_has_failed: bool) -> None:
        """Reaps the dead children of a cell that failed after many forks, since they still fill the limit."""
        if last_has_failed and (self._refusal or self._forks > _FEW_PROCESSES):
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        self._forks, self._refusal = 0, None

    def _wait(self) -> None:
        if not self._is_a_fork:
            if self._forks > _FEW_PROCESSES and _memory_is_short():
                self._pause()
            return
        gives_up_at = time.monotonic() + _WAIT_FOR_MEMORY_S
        # The pause comes first, since the others that waited may fork meanwhile.
        while self._pause() and _memory_is_short():
            if time.monotonic() > gives_up_at:
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    def _pause(self) -> bool:
        """Sleeps if there are many processes, the longer the more there are. Returns whether it did."""
        count = len(_pids() - self._older_pids)
        if count > _FEW_PROCESSES:
            time.sleep(_PAUSE_PER_PROCESS_S * count)
        return count > _FEW_PROCESSES


def _pids() -> set[str]:
    try:
        return set(filter(str.isdigit, os.listdir("/proc")))
    except OSError:
        return set()


def _memory_is_short() -> bool:
    try:
        with open("/proc/meminfo", "rb") as file:
            kib = {name: int(value) for name, value, *_ in map(bytes.split, file)}
    except OSError:
        return False
    return kib[b"MemAvailable:"] < _SHORT_OF_MEMORY_BELOW * kib[b"MemTotal:"]
