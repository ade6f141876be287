"""Runs the gateway for the daemon, and keeps the listener for sandboxes' URLs across its restarts."""

import os
import socket
from collections.abc import Callable

from vmpool.gateway.messages import Listen, Order, Report
from vmpool.sidecar.supervisor import Supervisor


class GatewaySupervisor(Supervisor[Order, Report]):
    """This supervisor also owns the listener, and gives each gateway that it starts a copy."""

    def __init__(
        self, on_start: Callable[[], None], on_report: Callable[[Report], None], on_exit: Callable[[], None]
    ) -> None:
        def started() -> None:
            # `on_start` sends the URLs. They go first, so that no client gets a 404 for one that exists.
            on_start()
            self._share_listener()

        super().__init__("gateway", Report, started, on_report, on_exit)
        self._listener: socket.socket | None = None

    @property
    def is_listening(self) -> bool:
        return self._listener is not None

    def listen(self, listener: socket.socket) -> None:
        """Takes over the listener, and shares it with the gateway if one is running."""
        self._listener = listener
        self._share_listener()

    async def close(self) -> None:
        """Closes the listener, and stops the gateway for good."""
        if self._listener:
            self._listener.close()
        await super().close()

    def _share_listener(self) -> None:
        if self.pid and self._listener:
            self.tell(Listen(), [os.dup(self._listener.fileno())])
