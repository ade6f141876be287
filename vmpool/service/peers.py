"""Defines what the service and the fronts ask of a cluster."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager

from prometheus_client import Metric

from vmpool.host.streams import Streams
from vmpool.images.catalog import ImageCatalog
from vmpool.saved.catalog import SnapshotCatalog
from vmpool.service.auth.keys import Credential
from vmpool.service.caller import Caller

Answer = Callable[[Sequence[int]], None]
Tunnel = AbstractAsyncContextManager[Streams]


class Peers:
    """Stands for the other nodes, of which a single host has none. `Cluster` overrides its methods."""

    def __init__(self, catalog: SnapshotCatalog, images: ImageCatalog, own_name: str | None = None) -> None:
        self.catalog = catalog
        self.images = images
        self.own_name = own_name

    def stored_bytes(self, tenant: str) -> int:
        """Adds up a tenant's snapshots and images on all nodes, and its paused sandboxes on this one."""
        of_images = self.images.stored_bytes(tenant) + self.images.retained_bytes[tenant]
        return self.catalog.stored_bytes(tenant) + of_images

    def gauges(self, own_state: str) -> Iterable[Metric]:
        """Returns the metrics of the cluster, as this node sees it."""
        return ()

    def have_pool(self, name: str) -> bool:
        """Tells whether another node has this pool."""
        return False

    async def fetch_templates(self, names: Iterable[str]) -> None:
        """Gets those of these templates that the cluster has and this node lacks."""

    async def fetch_tokens(self) -> None:
        """Returns once this node knows of all tokens that were made or revoked so far."""

    async def publish_tokens(self) -> None:
        """Tells the other nodes of this one's changes to tokens, or raises HostError."""

    async def find_key(self, sandbox_id: str | None, credential: Credential) -> Caller | None:
        """Finds the holder of a key to another node's sandbox."""
        return None

    async def connect_to_port(self, sandbox_id: str, port: int, shown: str) -> Tunnel | None:
        """Returns the way to a port of another node's sandbox, or None if no other node has the sandbox."""
        return None

    def follow_url_key(self, key: str, answer: Answer) -> None:
        """Calls `answer` with a descriptor that leads to the node of a URL, or with none."""
        answer([])
