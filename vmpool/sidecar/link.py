"""Holds a sidecar's end of its channel to the daemon.

Each packet, in either direction, is a number and an encoded message. An order that wants a reply has a number
above 0, which the reply repeats. Other orders, and reports, have 0. A reply may have no message.
"""

import os
import socket
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from vmpool.sidecar.codec import Decoder, encode
from vmpool.sidecar.control import ControlChannel

Order = TypeVar("Order")
Report = TypeVar("Report")


class DaemonLink(Generic[Order, Report]):
    """A link delivers the daemon's orders, and sends reports back.

    It ends the process when the daemon is gone.
    """

    def __init__(
        self, end: socket.socket, orders: object, on_order: Callable[[Order, list[int], int], None]
    ) -> None:
        """`orders` is the union of their classes. `on_order` gets each with its descriptors and number."""
        self._decoder = Decoder[Order](orders)
        self._on_order = on_order
        self._control = ControlChannel(end, self._receive, lambda: os._exit(0))

    def report(self, report: Report) -> None:
        """Sends a report that the daemon has not asked for."""
        self._control.send([0, encode(report)])

    def reply(self, number: int, report: Report | None = None) -> None:
        """Answers the order that had `number`."""
        self._control.send([number, None if report is None else encode(report)])

    def _receive(self, packet: Any, fds: list[int]) -> None:
        number, encoded = packet
        self._on_order(self._decoder.decode(encoded), fds, number)
