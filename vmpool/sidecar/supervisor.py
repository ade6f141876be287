"""Starts a sidecar, and holds the daemon's end of its channel. `link.py` describes the packets."""

import asyncio
import itertools
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from vmpool import deadlines
from vmpool.errors import HostError, going_away, host_error
from vmpool.host.process import start_in_session, watch_child
from vmpool.sidecar.codec import ValidatingDecoder, encode
from vmpool.sidecar.control import ControlChannel, channel_pair, close_all
from vmpool.sidecar.limits import SidecarLimits

_INHERITED = ("SSL_CERT_FILE", "SSL_CERT_DIR", "VMPOOL_TIME_SCALE", "LD_LIBRARY_PATH", "JOURNAL_STREAM")


Order = TypeVar("Order")
Report = TypeVar("Report")


class Supervisor(Generic[Order, Report]):
    """A supervisor starts a sidecar when there is an order for it, and validates what it sends back.

    A sidecar keeps nothing that the daemon cannot tell it again, so it is killed at any doubt.
    """

    def __init__(
        self,
        name: str,
        reports: object,
        on_start: Callable[[], None],
        on_report: Callable[[Report], None],
        on_exit: Callable[[], None],
    ) -> None:
        """`name` is the sidecar's package, and `reports` is the union of the classes that it may send."""
        self.name = name
        self.pid: int | None = None
        self.settings: Order | None = None
        """The first order that each new process gets. It must be set before one starts."""
        self._decoder = ValidatingDecoder[Report](reports)
        self._on_start = on_start
        self._on_report = on_report
        self._on_exit = on_exit
        self._control: ControlChannel | None = None
        self._exited: asyncio.Future[int | None] | None = None
        self._numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Report | None]] = {}
        self._stopping = False
        self._limits = SidecarLimits(name)

    def start(self) -> ControlChannel:
        """Starts the sidecar unless it is running, and returns its channel. Raises HostError if it cannot."""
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
        self._limits.apply_to(child.pid)
        self._exited = watch_child(child)
        self._control = ControlChannel(ours, self._receive, self._on_channel_closed)
        self._control.send([0, encode(self.settings)])
        self._on_start()
        return self._control

    def tell(self, order: Order, fds: Sequence[int] = ()) -> None:
        """Sends an order without waiting. The descriptors are closed here, also if this raises HostError."""
        try:
            control = self.start()
        except HostError:
            close_all(fds)
            raise
        control.send([0, encode(order)], fds)

    async def ask(self, order: Order) -> Report | None:
        """Sends an order, and returns the reply's report, if it has one.

        If this raises HostError, the sidecar is gone, and all that it held.
        """
        control, number = self.start(), next(self._numbers)
        reply: asyncio.Future[Report | None] = asyncio.get_running_loop().create_future()
        self._replies[number] = reply
        timeout = asyncio.get_running_loop().call_later(deadlines.RECONNECT_S, control.close)
        try:
            control.send([number, encode(order)])
            return await reply
        finally:
            timeout.cancel()
            self._replies.pop(number, None)

    def poll(self) -> None:
        """Delivers the reports that have arrived, without waiting for the event loop."""
        if self._control:
            self._control.poll()

    async def close(self) -> None:
        """Stops the sidecar for good, and waits until it has exited."""
        self._stopping = True
        if self._control:
            self._control.close()
        if self._exited:
            await asyncio.wait([self._exited], timeout=deadlines.TEARDOWN_S)
        await self._limits.remove()

    def _receive(self, packet: Any, fds: list[int]) -> None:
        close_all(fds)
        match packet:
            case [int(number), None]:
                self._resolve(number, None)
            case [int(number), encoded]:
                try:
                    report = self._decoder.decode(encoded)
                except ValueError:
                    # If it was meant as a reply, `ask` runs out of time and kills the sidecar.
                    return
                if number:
                    self._resolve(number, report)
                else:
                    self._on_report(report)
            case _ if self._control:
                self._control.close()

    def _resolve(self, number: int, report: Report | None) -> None:
        if (reply := self._replies.get(number)) and not reply.done():
            reply.set_result(report)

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
