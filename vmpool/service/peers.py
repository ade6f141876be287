"""Defines what the service and the fronts ask of a cluster. A single host has none."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from vmpool.config import Config
from vmpool.host.streams import Streams
from vmpool.saved.catalog import SnapshotCatalog
from vmpool.service.auth.keys import Credential
from vmpool.service.caller import Caller


class Peers(Protocol):
    """Stands for the other nodes."""

    own_name: str

    @property
    def catalog(self) -> SnapshotCatalog:
        """Gives the snapshots of all nodes."""

    @property
    def nats_problem(self) -> str | None:
        """Says why NATS does not answer, if it does not."""

    def count_states(self) -> Counter[str]:
        """Counts the other nodes in each state."""

    def have_pool(self, name: str) -> bool:
        """Tells whether another node has this pool."""

    async def fetch_templates(self, config: Config) -> None:
        """Gets the templates that a configuration's pools need."""

    async def fetch_tokens(self) -> None:
        """Returns once this node knows of all tokens that were made or revoked so far."""

    async def publish_tokens(self) -> None:
        """Tells the other nodes of this one's changes to tokens, or raises HostError."""

    async def find_key(self, sandbox_id: str | None, credential: Credential) -> Caller | None:
        """Finds the holder of a key to another node's sandbox."""

    async def connect_to_port(
        self, sandbox_id: str, port: int, traffic_key: str
    ) -> AbstractAsyncContextManager[Streams] | None:
        """Returns the way to a port of another node's sandbox, or None if no other node has the sandbox."""

    def follow_url_key(self, key: str, answer: Callable[[Sequence[int]], None]) -> None:
        """Calls `answer` with a descriptor that leads to the node of a URL, or with none."""
