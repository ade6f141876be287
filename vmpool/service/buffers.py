"""Bounds what each tenant can make the daemon hold: connections, requests on their way in, and output."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from vmpool import deadlines, limits
from vmpool.errors import AtCapacity
from vmpool.service.caller import Caller
from vmpool.service.quotas import Quotas
from vmpool.text import size

_LOOK_AGAIN_S = 0.25


@dataclass
class _Use:
    """Counts what one tenant holds now."""

    users: int = 0
    """Of this record, which goes with the last."""
    connections: int = 0
    held_bytes: int = 0
    arriving_bytes: int = 0
    unread_bytes: int = 0
    waiting: deque[tuple[int, asyncio.Future[None]]] = field(default_factory=deque)


class Charge:
    """Counts the bytes that one call holds against its tenant's `max_buffered_mib`."""

    def __init__(self, use: _Use | None = None, most_bytes: int = 0) -> None:
        self.bytes = 0
        self._use = use
        self._most_bytes = most_bytes

    def add(self, count: int) -> bool:
        """Counts more bytes, and says whether the tenant is still within its quota."""
        if not self._use:
            return True
        self.bytes += count
        self._use.held_bytes += count
        return self._use.held_bytes <= self._most_bytes


class Buffers:
    """Keeps each tenant's use of this daemon's connections and memory within its limits."""

    def __init__(self, quotas: Quotas) -> None:
        self._quotas = quotas
        self._uses: dict[str, _Use] = {}

    @contextmanager
    def connection(self, caller: Caller) -> Iterator[None]:
        """Counts a connection or an HTTP request while it lasts, or raises AtCapacity. Admins are exempt."""
        most = self._quotas.of(caller.tenant).max_connections
        with self._use_of(caller.tenant) as use:
            if use.connections >= most and not caller.admin:
                problem = f"You have {most} connections and requests open, your quota (max_connections)."
                raise AtCapacity(f"{problem} Close some, or try again shortly.", 1, "quota")
            use.connections += 1
            try:
                yield
            finally:
                use.connections -= 1

    @asynccontextmanager
    async def receiving(self, tenant: str, count: int) -> AsyncIterator[None]:
        """Waits, in order, until a large request of the tenant's may be read into memory."""
        with self._use_of(tenant) as use:
            turn = asyncio.get_running_loop().create_future()
            use.waiting.append((count, turn))
            _let_in(use)
            try:
                await turn
                yield
            finally:
                if turn.done() and not turn.cancelled():
                    use.arriving_bytes -= count
                _let_in(use)

    @contextmanager
    def call(self, tenant: str, request_bytes: int) -> Iterator[Charge]:
        """Gives a call its charge. A large request is refused while the tenant's calls hold their quota."""
        most_bytes = self._quotas.of(tenant).max_buffered_mib << 20
        with self._use_of(tenant) as use:
            charge = Charge(use, most_bytes)
            try:
                if not charge.add(request_bytes) and request_bytes > limits.SMALL_REQUEST_BYTES:
                    problem = f"Your calls hold {size(most_bytes)} of input and output, your quota"
                    raise AtCapacity(f"{problem} (max_buffered_mib). Try again when some end.", 1, "quota")
                yield charge
            finally:
                use.held_bytes -= charge.bytes

    def unread(
        self, tenant: str, count: int, is_a_stream: bool, drop: Callable[[], None]
    ) -> Callable[[], None]:
        """Counts output that waits for its client, until the function that it returns is called.

        While the tenant has too much of that, `drop` ends each connection that has stopped reading. A stream
        gets longer, since many may share a slow link.
        """
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            timer = loop.call_later(_LOOK_AGAIN_S, look)
            if use.unread_bytes > max(count, limits.MAX_UNREAD_BYTES):
                drop()
                forget()

        def forget() -> None:
            nonlocal count
            timer.cancel()
            use.unread_bytes -= count
            count = 0

        loop, use = asyncio.get_running_loop(), self._uses.get(tenant, _Use())
        use.unread_bytes += count
        timer = loop.call_later(deadlines.UNREAD_STREAM_S if is_a_stream else deadlines.UNREAD_RESULT_S, look)
        return forget

    @contextmanager
    def _use_of(self, tenant: str) -> Iterator[_Use]:
        use = self._uses.get(tenant) or self._uses.setdefault(tenant, _Use())
        use.users += 1
        try:
            yield use
        finally:
            use.users -= 1
            if not use.users:
                del self._uses[tenant]


def _let_in(use: _Use) -> None:
    while use.waiting:
        count, turn = use.waiting[0]
        if not turn.cancelled():
            if use.arriving_bytes + count > limits.MAX_ARRIVING_BYTES:
                return
            use.arriving_bytes += count
            turn.set_result(None)
        use.waiting.popleft()
