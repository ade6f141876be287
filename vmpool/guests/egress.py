"""Holds the descriptors on which a guest's traffic first shows, until the gateway takes them over."""

import asyncio
import os
from collections.abc import Callable


class EgressFds:
    """Owns those descriptors, by the gateway's names for them."""

    def __init__(self) -> None:
        self.fds: dict[str, int] = {}
        self._watched = False

    def watch(self, on_traffic: Callable[[], object]) -> None:
        """Calls back once, when the guest first sends something."""

        def on_readable() -> None:
            self._stop_watching()
            on_traffic()

        self._watched = True
        for fd in self.fds.values():
            asyncio.get_running_loop().add_reader(fd, on_readable)

    def take(self) -> dict[str, int]:
        """Gives the descriptors away."""
        self._stop_watching()
        fds, self.fds = self.fds, {}
        return fds

    def close(self) -> None:
        """Closes the descriptors that were not given away."""
        for fd in self.take().values():
            os.close(fd)

    def _stop_watching(self) -> None:
        if self._watched:
            self._watched = False
            for fd in self.fds.values():
                asyncio.get_running_loop().remove_reader(fd)
