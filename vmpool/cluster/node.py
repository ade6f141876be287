"""Makes the service a node of a cluster: it joins, routes each call, and leaves."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from nats.js import JetStreamContext

from vmpool import deadlines, metrics
from vmpool.cluster.cluster import Cluster
from vmpool.cluster.heartbeat import Heartbeat
from vmpool.cluster.links import ConnectionLost
from vmpool.cluster.members import SILENT_S, Member
from vmpool.cluster.nats_connection import JoinRefused, NatsUnavailable
from vmpool.cluster.placement import Placement
from vmpool.cluster.reports import Report
from vmpool.cluster.status import cluster_status
from vmpool.errors import VmpoolError, going_away
from vmpool.host.tasks import until, wait_at_most
from vmpool.service.api.context import Context
from vmpool.service.api.dispatch import RunHere
from vmpool.service.api.method import Method, Route
from vmpool.service.service import Service

_FIRST_TRY_S = 10 * deadlines.SCALE
_LAST_CALLS_S = 10 * deadlines.SCALE
_TIDY_S = 30
_SWEEP_S = 3600


class Node:
    """Implements `Router`, and runs the cluster's background work."""

    def __init__(self, cluster: Cluster, service: Service, port: int) -> None:
        self.cluster = cluster
        self.heartbeat = Heartbeat(service, cluster.nats, cluster.members, port)
        self.placement = Placement(service, cluster)
        self._local = service.local
        self._is_leaving = False
        cluster.nats.on_connect.append(self._check_for_a_twin)

    async def join(self) -> None:
        """Connects to NATS, before the service starts.

        A node starts without NATS too, but not with the wrong secret.
        """
        nats = self.cluster.nats
        self.cluster.members.remember(self.heartbeat.report())
        self.cluster.tasks.start(nats.stay_connected())
        await asyncio.wait([nats.first_try], timeout=_FIRST_TRY_S)
        if nats.first_try.done() and (refusal := nats.first_try.result()):
            raise refusal
        self.cluster.tasks.start(self.heartbeat.run())

    async def begin_serving(self) -> None:
        """Lets the other nodes pass claims on, and starts the sharing of tokens, templates and snapshots."""
        cluster = self.cluster
        await self.heartbeat.announce(None)
        cluster.tasks.start(cluster.members.watch(self._probe))
        of_images = (cluster.templates.reconciler, cluster.tenant_images.reconciler)
        for upkeep in (cluster.tokens, *of_images, *cluster.snapshots.reconcilers):
            cluster.tasks.start(upkeep.run())
        cluster.tasks.start(self._tidy())

    async def finish_calls(self) -> None:
        """Gives the calls that this node passed on a while to finish, since they would end with it."""
        self._is_leaving = True
        await self.heartbeat.announce(self._local.phase.ending.result())
        await wait_at_most(_LAST_CALLS_S, until(lambda: not self.cluster.forwarder.under_way))

    async def leave(self) -> None:
        """Tells the other nodes of a stop, and ends the background work."""
        cluster = self.cluster
        if self.heartbeat.phase == "stopping":
            await self.heartbeat.announce("stopped")
        for tasks in (cluster.tasks, cluster.snapshots.transfers):
            tasks.cancel()
            await tasks.wait()
        cluster.links.close_idle(0)

    async def route(self, context: Context, method: Method, request: Any, here: RunHere) -> Any:
        """Makes a call on the node or the nodes that its method's route names."""
        fan_out = self.cluster.fan_out
        match method.route:
            case Route.PLACED if getattr(request, "sandbox", None) is None:
                self._check_is_staying()
                return await self.placement.place(context, method.name, request, here)
            case Route.OWNER | Route.PLACED if getattr(request, "sandbox", None) is not None:
                return await self._to_owner(context, method.name, request, here)
            case Route.BUILDER if owner := await self.cluster.members.owner_of(request.build):
                return await self.cluster.forwarder.forward(owner, context, method.name, request.given)
            case Route.ALL | Route.REACHABLE:
                found = await here(request)
                ask = fan_out.ask_all if method.route is Route.ALL else fan_out.ask_reachable
                for part in (await ask(context, method.name, request.given)).values():
                    found += part
                return sorted(found, key=lambda shown: shown.get("created_at", 0))
            case Route.SUMMED:
                own = await here(request)
                await self.cluster.members.table.catch_up()
                others = await fan_out.ask_reachable(context, method.name, {})
                report = self.heartbeat.report()
                return cluster_status(self.cluster, report, own, others, context.caller.admin)
            case Route.EACH_OWNER:
                return await fan_out.ask_owners(context, method.name, request, here)
        return await here(request)

    async def _to_owner(self, context: Context, name: str, request: Any, here: RunHere) -> Any:
        # By the table first, since a paused sandbox may have been moved here by hand.
        if request.sandbox not in self._local.sandboxes.by_id:
            self._check_is_staying()
            if owner := await self.cluster.members.owner_of(request.sandbox):
                result = await self.cluster.forwarder.forward(owner, context, name, request.given)
                metrics.PASSED_ON.labels("call").inc()
                return result
        return await here(request)

    def _check_is_staying(self) -> None:
        if self._is_leaving:
            # Clients wait this out, and a balancer gives them another node.
            raise going_away("restarting")

    async def _probe(self, member: Member) -> None:
        cluster = self.cluster
        with suppress(ConnectionLost, VmpoolError, TimeoutError):
            async with asyncio.timeout(SILENT_S):
                link = await cluster.links.take(member)
                member.note_alive()
                cluster.links.give_back(link)
                report = await cluster.forwarder.ask(member, "node.report", {})
                cluster.members.update(Report.model_validate(report))

    async def _check_for_a_twin(self, _: JetStreamContext) -> None:
        twin = self.cluster.members.twin
        if twin and twin.address != self.heartbeat.report().address:
            with suppress(ConnectionLost):
                (await self.cluster.links.take(Member(twin))).close()
                raise JoinRefused(
                    f"The node {twin.name} at {twin.address} has the same identity, so one's state directory "
                    "is a copy of the other's. Remove state.db from the copy."
                )

    async def _tidy(self) -> None:
        cluster, swept_at = self.cluster, time.monotonic()
        while True:
            await asyncio.sleep(_TIDY_S)
            cluster.links.close_idle()
            await cluster.catch_up()
            is_first = all(member.report.tag > self._local.store.tag for member in cluster.members.present())
            if is_first and cluster.nats.up_since and time.monotonic() - swept_at > _SWEEP_S:
                swept_at = time.monotonic()
                with suppress(NatsUnavailable):
                    await cluster.blobs.sweep()
