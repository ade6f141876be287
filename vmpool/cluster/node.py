"""Puts the cluster's parts together, and sends each call where it belongs."""

import asyncio
import socket
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nats.js import JetStreamContext

from vmpool import deadlines, ids, metrics
from vmpool.cluster import certificates
from vmpool.cluster.nats_connection import NatsUnavailable, NatsConnection, JoinRefused
from vmpool.cluster.forwarder import Forwarder
from vmpool.cluster.blob_store import BlobStore
from vmpool.cluster.fan_out import FanOut
from vmpool.cluster.links import ConnectionLost, Links
from vmpool.cluster.members import SILENT_S, Member, Members
from vmpool.cluster.port_proxy import PortProxy
from vmpool.cluster.placement import CLAIMS, Placement
from vmpool.cluster.heartbeat import Heartbeat
from vmpool.cluster.reports import Report
from vmpool.cluster.secret import Secret, read_line
from vmpool.cluster.snapshots import Snapshots
from vmpool.cluster.kv_mirror import KvMirror
from vmpool.cluster.templates import SharedTemplates
from vmpool.cluster.tokens import SharedTokens
from vmpool.config import Config
from vmpool.config.cluster import ClusterConfig
from vmpool.errors import HostError, VmpoolError, going_away
from vmpool.host.tasks import Tasks, in_thread
from vmpool.service.api.context import Context
from vmpool.service.peers import Here
from vmpool.service.service import Service
from vmpool.service.store import Store

_FORMAT = 1
_FIRST_TRY_S = 10 * deadlines.SCALE
_LAST_CALLS_S = 10 * deadlines.SCALE
_TIDY_S = 30
_SWEEP_S = 3600


class Node:
    def __init__(
        self, config: ClusterConfig, service: Service, store: Store, state_dir: Path, listener: socket.socket
    ) -> None:
        secret = Secret(read_line(config.secret_file, "cluster.secret_file"), config.name)
        self.own_name = config.node
        self.listening, dialling = certificates.contexts(secret, store.tag)
        self._service = service
        self._tag = store.tag
        self._is_leaving = False
        self._tasks = Tasks()
        self._nats = nats = NatsConnection(config, secret)
        # The order is that in which they load.
        self._about = KvMirror(nats, "about")
        nats.on_connect.append(self._check_cluster)
        self._members = members = Members(service, store, nats)
        nats.on_connect.append(self._check_for_a_twin)
        self._tokens = SharedTokens(store, nats)
        self._blobs = BlobStore(nats, state_dir)
        self._snapshots = Snapshots(service, nats, members, self._blobs, store.tag)
        self._templates = SharedTemplates(service.config, nats, members, self._blobs, state_dir, store.tag)
        self.reporter = Heartbeat(service, nats, members, store.tag, listener.getsockname()[1])
        self._links = Links(dialling)
        self._forwarder = forwarder = Forwarder(service, self._links, config.node)
        self._gathering = gathering = FanOut(members, forwarder, nats, self.reporter)
        self.placing = Placement(service, members, forwarder, gathering, self._snapshots)
        self._passages = PortProxy(service, members, forwarder)
        self.find_key, self.visit = gathering.find_key, self._passages.visit
        self._gathered = {
            "list": gathering.list_all,
            "usage": gathering.usage,
            "status": gathering.status,
            "quarantine": gathering.quarantine,
        }
        service.peers = self
        service.shelf.catalog = self._snapshots
        service.access.learn_new_tokens = self._tokens.catch_up
        service.network.on_foreign_key = self._passages.follow_key

    @property
    def nats_problem(self) -> str | None:
        return self._nats.problem

    def census(self) -> Mapping[str, int]:
        states = (self.reporter.report().state, *(member.state for member in self._members))
        return {"serving": 0, "lost": 0, **Counter(states)}

    def have_pool(self, name: str) -> bool:
        return any(name in member.report.pools for member in self._members if not member.is_gone)

    async def join(self) -> None:
        """Before the service starts. A node starts without NATS too, but not with the wrong secret."""
        await in_thread(self._blobs.clear_scratch)
        self._members.remember(self.reporter.report())
        self._nats.first_try = asyncio.get_running_loop().create_future()
        self._tasks.start(self._nats.stay_connected())
        await asyncio.wait([self._nats.first_try], timeout=_FIRST_TRY_S)
        if self._nats.first_try.done() and (refusal := self._nats.first_try.result()):
            raise refusal
        self._tasks.start(self.reporter.run())

    async def prepare(self, config: Config) -> None:
        await self._templates.prepare(config)

    async def begin_serving(self) -> None:
        """The other nodes may pass claims on from now."""
        self.reporter.phase = None
        await self.reporter.publish()
        self._tasks.start(self._members.watch(self._probe))
        for upkeep in (self._tokens, self._templates.reconciler, *self._snapshots.reconcilers):
            self._tasks.start(upkeep.run())
        self._tasks.start(self._tidy())

    async def finish_calls(self) -> None:
        """Those that it passed on would end with this node, so they get a while."""
        self._is_leaving = True
        self.reporter.phase = self._service.ending.result()
        await self.reporter.publish()
        give_up = time.monotonic() + _LAST_CALLS_S
        while self._forwarder.under_way and time.monotonic() < give_up:
            await asyncio.sleep(0.01)

    async def leave(self) -> None:
        if self.reporter.phase == "stopping":
            self.reporter.phase = "stopped"
            await self.reporter.publish()
        for tasks in (self._tasks, self._snapshots.transfers, self._passages.tasks, self.placing.untying):
            tasks.cancel()
            await tasks.wait()
        self._links.close_idle(0)

    async def route(self, context: Context, name: str, parameters: dict[str, Any], here: Here) -> Any:
        sandbox = parameters.get("sandbox")
        if not context.via:
            if self._is_leaving and (sandbox is not None or name in CLAIMS) and not self._has(sandbox):
                # Clients wait this out, and a balancer gives them another node.
                raise going_away("restarting")
            if sandbox is None and name in CLAIMS:
                return await self.placing.place(context, name, parameters, here)
            if name in self._gathered:
                return await self._gathered[name](context, parameters, here)
            is_elsewhere = isinstance(sandbox, str) and name != "token.create" and not self._has(sandbox)
            if is_elsewhere and (owner := await self._members.find(ids.tag_in_id(str(sandbox)))):
                result = await self._forwarder.carry(owner, context, name, parameters)
                metrics.PASSED_ON.labels("call").inc()
                return result
        return await (
            self._on_tokens(name, parameters, here) if name.startswith("token.") else here(parameters)
        )

    def _has(self, sandbox: object) -> bool:
        """A paused one may have been moved here by hand."""
        service = self._service
        return isinstance(sandbox, str) and bool(
            sandbox in service.roster.running or service.shelf.paused(sandbox)
        )

    async def _on_tokens(self, name: str, parameters: dict[str, Any], here: Here) -> Any:
        if name != "token.mint":
            await self._tokens.catch_up()
        result = await here(parameters)
        try:
            await self._tokens.publish()
        except NatsUnavailable as error:
            if name.startswith("token.revoke"):
                raise HostError(
                    f"The token is revoked on {self.own_name}, and works on the other nodes until they hear "
                    f"of that. {error}"
                ) from None
        return result

    async def _probe(self, member: Member) -> None:
        with suppress(ConnectionLost, VmpoolError, TimeoutError):
            async with asyncio.timeout(SILENT_S):
                link = await self._links.take(member)
                member.hear()
                self._links.give_back(link)
                self._members.take(Report.model_validate(await self._forwarder.ask(member, "node.report", {})))

    async def _check_cluster(self, _: JetStreamContext) -> None:
        about, name = self._about, self._nats.config.name
        if "format" not in about.records and not about.has_unreadable:
            await about.swap("format", _FORMAT)
        if "format" not in about.records:
            raise JoinRefused(
                f"The cluster `{name}` on this NATS has another secret. Copy cluster.secret_file from one of "
                "its nodes, or choose another cluster.name."
            )
        if about.records["format"] > _FORMAT:
            raise JoinRefused(f"The cluster `{name}` was made by a newer vmpool. Upgrade this one.")

    async def _check_for_a_twin(self, _: JetStreamContext) -> None:
        twin = self._members.twin
        if twin and twin.address != self.reporter.report().address:
            with suppress(ConnectionLost):
                (await self._links.take(Member(twin))).close()
                raise JoinRefused(
                    f"The node {twin.name} at {twin.address} has the same identity, so one's state directory "
                    "is a copy of the other's. Remove state.db from the copy."
                )

    async def _tidy(self) -> None:
        swept_at = time.monotonic()
        while True:
            await asyncio.sleep(_TIDY_S)
            self._links.close_idle()
            # This also finds a watch that has stalled.
            await asyncio.gather(
                self._tokens.catch_up(), self._snapshots.catch_up(), self._templates.catch_up()
            )
            is_first = all(member.is_gone or member.report.tag > self._tag for member in self._members)
            if is_first and self._nats.up_since and time.monotonic() - swept_at > _SWEEP_S:
                swept_at = time.monotonic()
                with suppress(NatsUnavailable):
                    await self._blobs.sweep()
