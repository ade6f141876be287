"""Starts the fork server, and asks it for programs."""

import marshal
import os
import socket
from collections.abc import Callable
from typing import Any

from guest_agent import processes
from guest_agent.accounts import find_account
from guest_agent.layout import APP_DIR
from guest_agent.loop import loop
from guest_agent.processes import Exit

_START = f"import sys; sys.path[0] = {APP_DIR!r}; import guest_agent.programs.fork_server as s; s.main()"
_MARSHAL_VERSION = 4
"""Every Python that a template may have reads this one."""


class ForkClient:
    """Holds the connection to a fork server, which runs one program at a time."""

    def __init__(self, env: dict[str, str], on_settled: Callable[[], None]) -> None:
        """Starts the server, and calls `on_settled` once it is ready or has failed."""
        self.is_ready = False
        self.tag = processes.new_tag()
        """All its programs inherit this."""
        self._on_settled = on_settled
        self._on_exit: Callable[[Exit], None] | None = None
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            descriptors: list[int | str] = [os.devnull, os.devnull, os.devnull, theirs.fileno()]
            argv, root = ["python3", "-c", _START], find_account("root")
            processes.spawn(argv, root, env, "/", descriptors, self.tag, self._server_exited)
        loop.add_reader(self._socket.fileno(), self._readable)

    def start(self, request: dict[str, Any], standard: list[int], on_exit: Callable[[Exit], None]) -> None:
        """Starts a program with these three descriptors."""
        with open(os.memfd_create("request"), "w+b", buffering=0) as file:
            file.write(marshal.dumps(request, _MARSHAL_VERSION))
            file.seek(0)
            socket.send_fds(self._socket, [b"\0"], [*standard, file.fileno()])
        self._on_exit = on_exit

    def _readable(self) -> None:
        if not (message := self._socket.recv(4096)):
            loop.remove_reader(self._socket.fileno())
        elif message == b"ready":
            self.is_ready = True
            self._on_settled()
        else:
            status, cpu_s, peak_bytes = message.split()
            self._report(Exit(os.waitstatus_to_exitcode(int(status)), float(cpu_s), int(peak_bytes)))

    def _server_exited(self, ending: Exit) -> None:
        was_ready, self.is_ready = self.is_ready, False
        if was_ready:
            self._report(Exit(ending.status or 1, 0, 0))
        else:
            self._on_settled()

    def _report(self, ending: Exit) -> None:
        on_exit, self._on_exit = self._on_exit, None
        if on_exit:
            on_exit(ending)
