"""The daemon's hold on such a process, which it starts when there is something to tell it."""

import asyncio
import itertools
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from vmpool import deadlines
from vmpool.errors import HostError, going_away, host_error
from vmpool.host.process import start_in_session, watch_child
from vmpool.sidecar.control import ControlChannel, channel_pair, close_all

_INHERITED = ("SSL_CERT_FILE", "SSL_CERT_DIR", "VMPOOL_TIME_SCALE", "LD_LIBRARY_PATH", "JOURNAL_STREAM")


class Supervisor:
    """The process keeps nothing that the daemon cannot tell it again, so it is killed at any doubt."""

    def __init__(
        self,
        name: str,
        on_start: Callable[[], None],
        on_event: Callable[[list[Any]], None],
        on_exit: Callable[[], None],
    ) -> None:
        self.name = name
        self.pid: int | None = None
        self.settings: dict[str, Any] = {}
        self._on_start = on_start
        self._on_event = on_event
        self._on_exit = on_exit
        self._control: ControlChannel | None = None
        self._listener: socket.socket | None = None
        self._exited: asyncio.Future[int | None] | None = None
        self._numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._stopping = False

    def start(self) -> ControlChannel:
        if self._control:
            return self._control
        if self._stopping:
            raise HostError(str(going_away("stopping")))
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        try:
            ours, theirs = channel_pair()
            with theirs:
                child = start_in_session(
                    [sys.executable, "-P", "-m", f"vmpool.{self.name}"],
                    (theirs.fileno(), 2, 2),
                    env | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
        except OSError as error:
            raise host_error(error, f"start the {self.name}") from None
        self.pid = child.pid
        self._exited = watch_child(child)
        self._control = ControlChannel(ours, self._receive, self._on_channel_closed)
        self._control.send([0, "configure", self.settings])
        # The gateway's URLs first, so that no visitor is told that there is none.
        self._on_start()
        self._share_listener()
        return self._control

    @property
    def is_listening(self) -> bool:
        return self._listener is not None

    def listen(self, listener: socket.socket) -> None:
        """The daemon keeps the listener for sandboxes' ports, so that it outlasts any one gateway."""
        self._listener = listener
        self._share_listener()

    def tell(self, kind: str, arguments: dict[str, Any], fds: Sequence[int] = ()) -> None:
        try:
            control = self.start()
        except HostError:
            close_all(fds)
            raise
        control.send([0, kind, arguments], fds)

    async def ask(self, kind: str, arguments: dict[str, Any]) -> Any:
        """If this raises HostError, the process is gone, and all that it held."""
        control, number = self.start(), next(self._numbers)
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        timeout = asyncio.get_running_loop().call_later(deadlines.RECONNECT_S, control.close)
        try:
            control.send([number, kind, arguments])
            return await reply
        finally:
            timeout.cancel()
            self._replies.pop(number, None)

    def poll(self) -> None:
        if self._control:
            self._control.poll()

    async def close(self) -> None:
        self._stopping = True
        if self._control:
            self._control.close()
        if self._listener:
            self._listener.close()
        if self._exited:
            await asyncio.wait([self._exited], timeout=deadlines.TEARDOWN_S)

    def _share_listener(self) -> None:
        if self._control and self._listener:
            self._control.send([0, "listen", {}], [os.dup(self._listener.fileno())])

    def _receive(self, message: Any, fds: list[int]) -> None:
        close_all(fds)
        match message:
            case [int(number), value]:
                if (reply := self._replies.get(number)) and not reply.done():
                    reply.set_result(value)
            case [str(), str(), *_]:
                self._on_event(message)
            case _ if self._control:
                self._control.close()

    def _on_channel_closed(self) -> None:
        assert self.pid and self._exited
        if not self._exited.done():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.pid = self._control = None
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(
                    HostError(f"The {self.name} stopped. Try again, or see the daemon's log.")
                )
        self._on_exit()
