"""Gives every cell working standard streams, whatever the cell before did to them."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

from guest_agent.python_cell.channel import copy_aside, wait_until_read
from guest_agent.python_cell.streams import Streams

_NAMES = ("stdin", "stdout", "stderr")
_flush_c_streams = ctypes.CDLL(None).fflush


class StandardStreams:
    """Holds spare copies of the three descriptors, and the files on them."""

    def __init__(self) -> None:
        self._opener = Streams()
        self._spares = [copy_aside(fd) for fd in range(3)]
        self._files: dict[str, Any] = {}
        self.repair()

    def repair(self) -> None:
        """Undoes a close or a redirection. A wrapper of the user's own, such as a tee, stays."""
        for fd, name in enumerate(_NAMES):
            try:
                os.dup2(self._spares[fd], fd)
                if name not in self._files or not _leads_to(getattr(sys, name, None), fd):
                    self._files[name] = self._opener.open(fd)
                    vars(sys).update({name: self._files[name], f"__{name}__": self._files[name]})
            except OSError:
                continue

    def flush(self) -> None:
        """Writes out all that waits, in Python's buffers and in C's."""
        streams: tuple[Any, Any] = (sys.stdout, sys.stderr)
        for stream in streams:
            try:
                # The interpreter's own keep nothing back, unless a cell has reconfigured them.
                if stream not in self._files.values() or not stream.write_through:
                    stream.flush()
            except Exception:
                continue
        self._opener.send()
        _flush_c_streams(None)

    def deliver(self) -> None:
        """Returns once the agent has read what was printed so far."""
        self.flush()
        for spare in self._spares[1:]:
            wait_until_read(spare)


def _leads_to(stream: Any, fd: int) -> bool:
    try:
        if type(stream).__module__ == "_io":
            return bool(stream.fileno() == fd)
        return stream is not None and not getattr(stream, "closed", False)
    except Exception:
        return False
