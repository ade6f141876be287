"""Runs programs as another user for the `sudo` command, since setuid has no effect under gVisor."""

import json
import os
import socket
from contextlib import suppress

from guest_agent import processes
from guest_agent.accounts import environment, find_account
from guest_agent.layout import SUDO_SOCKET
from guest_agent.loop import loop
from guest_agent.settings import settings
from guest_agent.task import Refusal

_MAX_REQUEST_BYTES = 4 << 20


def listen() -> None:
    """Starts taking requests from the `sudo` command."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SUDO_SOCKET)
    listener.listen(64)
    listener.setblocking(False)
    loop.add_reader(listener.fileno(), lambda: _Request(listener.accept()[0]).begin())


class _Request:
    """Serves one `sudo`.

    It sends a line of JSON with three descriptors, then a byte for each signal. The answer is a line of JSON.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._received = bytearray()
        self._descriptors: list[int] = []
        self._pid = 0

    def begin(self) -> None:
        self._connection.setblocking(False)
        loop.add_reader(self._connection.fileno(), self._readable)

    def _readable(self) -> None:
        data = b""
        with suppress(OSError):
            data, descriptors, _, _ = socket.recv_fds(self._connection, 1 << 16, 3)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            self._descriptors += descriptors
        if self._pid:
            # Whoever kills sudo means to end the program, and cannot signal it directly.
            for number in data or [9]:
                with suppress(OSError):
                    os.killpg(self._pid, number)
            if not data:
                self._close()
            return
        self._received += data
        if not data or len(self._received) > _MAX_REQUEST_BYTES or len(self._descriptors) > 3:
            self._close()
        elif data.endswith(b"\n"):
            try:
                self._start()
            except (Refusal, OSError, ValueError, TypeError, LookupError) as error:
                self._answer(1, getattr(error, "strerror", None) or str(error))

    def _start(self) -> None:
        request = json.loads(self._received)
        if settings.confined:
            raise Refusal('a program cannot use it with `isolation="process"`. Use `"sandbox"`.')
        if not settings.allows_sudo:
            raise Refusal(
                "this sandbox's pool does not allow it. Work as the ordinary user, for whom "
                "`pip install` works, or ask the operator to set `sudo = true` on the pool."
            )
        account = find_account(request["user"])
        env = environment(account, {"env": request["env"]})
        tag = int(request["tag"])
        try:
            self._pid = processes.spawn(
                request["argv"], account, env, request["cwd"], self._descriptors, tag, self._exited
            )
        except OSError as error:
            raise Refusal(f"{request['argv'][0]}: {error.strerror}") from None
        self._close_descriptors()

    def _exited(self, ending: processes.Exit) -> None:
        self._answer(ending.status if ending.status >= 0 else 128 - ending.status, "")

    def _answer(self, exit_code: int, problem: str) -> None:
        with suppress(OSError):
            self._connection.send(json.dumps([exit_code, problem]).encode() + b"\n")
        self._close()

    def _close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _close(self) -> None:
        self._close_descriptors()
        if self._connection.fileno() >= 0:
            loop.remove_reader(self._connection.fileno())
            self._connection.close()
