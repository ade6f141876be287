"""Tracks whether the daemon serves, drains or ends."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from vmpool.errors import going_away


class DaemonPhase:
    """Holds the facts from which it follows whether the daemon takes new sandboxes."""

    def __init__(self) -> None:
        self.ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Gives `stopping` or `restarting`, when the daemon is to end."""
        self.discards = False
        """Whether the stop destroys the sandboxes that run."""
        self.starts_the_next = False
        """Whether the restart was asked for by a caller, who expects a daemon afterwards."""
        self.is_draining = False
        self.has_detached = False
        """Whether the sandboxes have been left to the next daemon."""
        self._stops_under_way = 0

    @property
    def closed(self) -> str | None:
        """Says why no sandbox may start, if none may: `draining`, `stopping` or `restarting`."""
        if self.ending.done():
            return self.ending.result()
        if self._stops_under_way:
            return "stopping"
        return "draining" if self.is_draining else None

    def end(self, how: str, discards: bool = False, starts_the_next: bool = False) -> None:
        """Tells the daemon to end, by `stopping` or by `restarting`. The first call decides."""
        if not self.ending.done():
            self.discards, self.starts_the_next = discards, starts_the_next
            self.ending.set_result(how)

    @contextmanager
    def preparing_to_stop(self) -> Iterator[None]:
        """Lets no sandbox start during the block."""
        self._stops_under_way += 1
        try:
            yield
        finally:
            self._stops_under_way -= 1

    def check_is_serving(self) -> None:
        """Raises once the next daemon has the sandboxes, since they would look gone here."""
        if self.has_detached:
            raise going_away("restarting")
