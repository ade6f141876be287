"""What the service and the fronts ask of a cluster. A single host has none."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from vmpool.config import Config
from vmpool.host.streams import Streams
from vmpool.service.caller import Caller
from vmpool.service.keys import Proof

Here = Callable[[Any], Awaitable[Any]]
"""Makes the call on this node, with these parameters."""


class Peers(Protocol):
    own_name: str

    @property
    def nats_problem(self) -> str | None: ...

    def census(self) -> Mapping[str, int]:
        """How many nodes are in each state."""

    def have_pool(self, name: str) -> bool: ...

    async def prepare(self, config: Config) -> None:
        """Gets the templates that its pools need."""

    async def route(self, context: Any, name: str, parameters: Any, here: Here) -> Any:
        """Makes a call on the node or the nodes that it is for."""

    async def find_key(self, sandbox_id: str | None, proof: Proof) -> Caller | None: ...

    def visit(self, sandbox_id: str, port: int, shown: str) -> AbstractAsyncContextManager[Streams]:
        """As `visits.visit`, on whichever node has the sandbox."""
