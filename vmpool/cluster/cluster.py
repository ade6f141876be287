"""Builds the parts through which a node knows and reaches the others. They need nothing of the service."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from nats.js import JetStreamContext
from prometheus_client.core import GaugeMetricFamily, Metric

from vmpool import metrics
from vmpool.cluster import certificates
from vmpool.cluster.blob_store import BlobStore
from vmpool.cluster.fan_out import FanOut
from vmpool.cluster.forwarder import Forwarder
from vmpool.cluster.kv_mirror import KvMirror
from vmpool.cluster.links import Links
from vmpool.cluster.members import Members
from vmpool.cluster.nats_connection import JoinRefused, NatsConnection
from vmpool.cluster.port_proxy import proxy_url, tunnel_to
from vmpool.cluster.secret import Secret, read_line
from vmpool.cluster.snapshots import SharedCatalog
from vmpool.cluster.templates import SharedTemplates
from vmpool.cluster.tenant_images import SharedImages
from vmpool.cluster.tokens import SharedTokens
from vmpool.config.cluster import ClusterConfig
from vmpool.host.tasks import Tasks
from vmpool.service.auth.keys import Credential
from vmpool.service.caller import Caller
from vmpool.service.peers import Answer, Peers, Tunnel
from vmpool.service.state import LocalState

_FORMAT = 1


class Cluster(Peers):
    """Stands for the other nodes of a cluster. `Peers` describes the methods."""

    def __init__(self, config: ClusterConfig, local: LocalState) -> None:
        secret = Secret(read_line(config.secret_file, "cluster.secret_file"), config.name)
        self.server_tls, client_tls = certificates.contexts(secret, local.store.tag)
        self.tasks = Tasks()
        """The background work, which ends when the node leaves."""
        self.nats = nats = NatsConnection(config, secret)
        # The order is that in which they load.
        self._about = KvMirror(nats, "about")
        nats.on_connect.append(self._check_format)
        self.members = Members(local, nats)
        self.tokens = SharedTokens(local.store, nats)
        self.blobs = BlobStore(nats)
        self.snapshots = SharedCatalog(local, nats, self.members, self.blobs)
        self.templates = SharedTemplates(local, nats, self.members, self.blobs)
        self.tenant_images = SharedImages(local, nats, self.members, self.blobs)
        self.links = Links(client_tls)
        self.forwarder = Forwarder(local.auth, self.links, config.node)
        self.fan_out = FanOut(self.members, self.forwarder)
        super().__init__(self.snapshots, self.tenant_images, config.node)

    def gauges(self, own_state: str) -> Iterable[Metric]:
        states = {"serving": 0, "lost": 0, **Counter([own_state, *(member.state for member in self.members)])}
        yield metrics.gauge("cluster_nodes", "The nodes, as this one sees them", "state", states)
        yield GaugeMetricFamily("vmpool_nats_up", "1 while NATS answers", not self.nats.problem)

    def have_pool(self, name: str) -> bool:
        return any(name in member.report.pools for member in self.members.present())

    async def fetch_templates(self, names: Iterable[str]) -> None:
        await self.templates.fetch_missing(names)

    async def fetch_tokens(self) -> None:
        await self.tokens.catch_up()

    async def publish_tokens(self) -> None:
        await self.tokens.publish()

    async def find_key(self, sandbox_id: str | None, credential: Credential) -> Caller | None:
        return await self.fan_out.find_key(sandbox_id, credential)

    async def connect_to_port(self, sandbox_id: str, port: int, shown: str) -> Tunnel | None:
        if not (owner := await self.members.owner_of(sandbox_id)):
            return None
        return tunnel_to(self.forwarder, owner, "node.visit", sandbox=sandbox_id, port=port, shown=shown)

    def follow_url_key(self, key: str, answer: Answer) -> None:
        self.tasks.start(proxy_url(self.forwarder, self.members, key, answer))

    async def catch_up(self) -> None:
        """Reads all that the other nodes have shared so far. This also finds a watch that has stalled."""
        shared = (self.tokens, self.catalog, self.images, self.templates.table)
        await asyncio.gather(*(each.catch_up() for each in shared))

    async def _check_format(self, _: JetStreamContext) -> None:
        about, name = self._about, self.nats.config.name
        if "format" not in about.records and not about.has_unreadable:
            await about.swap("format", _FORMAT)
        if "format" not in about.records:
            raise JoinRefused(
                f"The cluster `{name}` on this NATS has another secret. Copy cluster.secret_file from one of "
                "its nodes, or choose another cluster.name."
            )
        if about.records["format"] > _FORMAT:
            raise JoinRefused(f"The cluster `{name}` was made by a newer vmpool. Upgrade this one.")
