"""Chooses the node for a claim: this one if it has a clone ready, else one that has, else one with room."""

import dataclasses
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from vmpool import metrics
from vmpool.cluster.cluster import Cluster
from vmpool.cluster.forwarder import Unreachable, own_context
from vmpool.cluster.members import Member
from vmpool.cluster.snapshots import could_restore
from vmpool.errors import AtCapacity, DaemonUnavailable, HostError, SandboxGone, VmpoolError
from vmpool.rpc.requests import Create, Run, RunProgram
from vmpool.service.api.context import Context
from vmpool.service.api.dispatch import RunHere
from vmpool.service.lifecycle.snapshots import find_snapshot, key_of_snapshot
from vmpool.service.service import Service

_TRIES = 3
_FINAL = ("quota", "rate", "claim_timeout")

Claim = Create | Run | RunProgram
_Choice = tuple[Member | None, bool]
"""A node, where None is this one, and whether it is wanted only if it has a clone ready."""


class Placement:
    """Places new sandboxes, and tries other nodes when one refuses."""

    def __init__(self, service: Service, cluster: Cluster) -> None:
        self._tasks = cluster.tasks
        self._service = service
        self._members = cluster.members
        self._forwarder = cluster.forwarder
        self._fan_out = cluster.fan_out
        self._catalog = cluster.snapshots

    def has_ready(self, pool: str) -> bool:
        """Tells whether this node has a clone of the pool ready."""
        pools = self._service.pools
        return pool in pools.sources and pools[pool].ready_count > 0

    async def place(self, context: Context, name: str, request: Claim, here: RunHere) -> Any:
        """Makes a call that needs a new sandbox, on the best node for it."""
        if context.call_id.is_repeat:
            if self._service.local.sandboxes.made_by(context.caller, context.call_id.name):
                return await here(request)
            if maker := await self._fan_out.find_maker(context):
                return await self._pass(maker, context, name, request, False)
            if not isinstance(request, Create):
                return await here(request)
        pool = self._pool_for(context, request.pool)
        refusal: VmpoolError | None = None
        if isinstance(request, Create) and request.snapshot is not None:
            choices = self._for_snapshot(context, request.snapshot, request.from_disk)
            passed_on: Claim = request
        else:
            # This is the usual case, and costs a claim no more than these checks.
            if self._should_try_here(pool, request) and not self._service.unready:
                try:
                    return await here(request)
                except AtCapacity as error:
                    if error.reason in _FINAL:
                        raise
                    refusal = error
            choices = self._for_pool(pool, was_refused=bool(refusal))
            passed_on = request.model_copy(update={"pool": pool})
        async with aclosing(choices):
            async for member, if_ready in choices:
                try:
                    if member is None:
                        return await here(request)
                    return await self._pass(member, context, name, passed_on, if_ready)
                except VmpoolError as error:
                    if not _another_may_do(error, request):
                        raise
                    if not (if_ready or (refusal and member) or isinstance(error, SandboxGone)):
                        refusal = error
        if refusal and not isinstance(refusal, Unreachable):
            raise refusal
        if pool not in self._service.pools.sources and any(pool in m.report.pools for m in self._members):
            raise AtCapacity(f"No node that has the pool `{pool}` can take a sandbox now.", 1, "host_full")
        return await here(request)

    def _should_try_here(self, pool: str, request: Claim) -> bool:
        # Another node's ready clones are of no use to a variant.
        is_variant = isinstance(request, Create) and request.may_need_variant
        return self.has_ready(pool) or (is_variant and pool in self._service.pools.sources)

    def _pool_for(self, context: Context, wanted: str | None) -> str:
        """Returns the pool's name, or the empty text if the request is at fault, which this node explains."""
        if wanted is not None:
            return wanted if context.caller.may_use(wanted) else ""
        with suppress(VmpoolError):
            return self._service.factory.pool_name(context.caller, None)
        return min(context.caller.pools or (), default="")

    async def _for_pool(self, pool: str, was_refused: bool) -> AsyncGenerator[_Choice, None]:
        """Yields the nodes to try, each from the latest reports, less what this node has passed on since."""

        def candidates() -> list[Member]:
            open_to_it = (m for m in self._members if m.takes_claims and pool in m.report.pools)
            return [m for m in open_to_it if m.report.pools[pool].has_room and m not in tried]

        pools = self._service.pools
        may_wait_here = pool in pools.sources and not (was_refused or self._service.unready)
        tried: list[Member] = []
        for _ in range(_TRIES):
            if not (ready := [member for member in candidates() if member.report.pools[pool].ready > 0]):
                break
            (member,) = random.choices(ready, [member.report.pools[pool].ready for member in ready])
            member.report.pools[pool].ready -= 1
            if may_wait_here and not tried:
                pools[pool].note_miss()
            tried.append(member)
            yield member, True
        tried.clear()
        for _ in range(_TRIES + 1 if may_wait_here else _TRIES):
            found = candidates()
            random.shuffle(found)
            least = min(found, key=lambda member: member.report.pools[pool].waiting, default=None)
            is_usable = may_wait_here and pool in pools.sources and not pools[pool].is_failing
            if is_usable and not (least and least.report.pools[pool].waiting < pools[pool].waiting_count):
                may_wait_here = False
                yield None, False
            elif least:
                least.report.pools[pool].waiting += 1
                tried.append(least)
                yield least, False

    async def _for_snapshot(
        self, context: Context, name: str, from_disk: bool
    ) -> AsyncGenerator[_Choice, None]:
        try:
            saved = await find_snapshot(self._catalog, context.caller, name)
        except VmpoolError:
            return
        key = key_of_snapshot(context.caller, name)
        is_here, home = self._service.local.saved.get(key) is saved, self._catalog.home_of(key)
        runtimes = {source.restorer.runtime.name for source in self._service.pools.sources.values()}
        has_runtime = saved.manifest.origin.runtime in runtimes
        could_fetch = has_runtime and self._catalog.could_fetch(key, saved, from_disk)
        able = [m for m in self._members if m.takes_claims and could_restore(m.report, saved, from_disk)]
        others: list[Member | None] = [m for m in random.sample(able, len(able)) if m.report.tag != home]
        at_home: list[Member | None] = [member for member in able if member.report.tag == home]
        if self._service.unready or not (is_here or could_fetch):
            order = at_home + others
        elif is_here:
            order = [None, *at_home, *others]
        else:
            # The node that has its files answers long before they could be here.
            self._catalog.begin_fetch(key)
            order = [*at_home, None, *others]
        for member in order[: _TRIES + 1]:
            yield member, False

    async def _pass(self, member: Member, context: Context, name: str, request: Claim, if_ready: bool) -> Any:
        call = (member, context, name, request.given, False)
        if isinstance(request, Create) and request.tied:
            link, result = await self._forwarder.forward_and_hold(*call, if_ready=if_ready)

            def untie() -> None:
                # The tie ended with the link, if that node has restarted since.
                if link.is_stale:
                    self._tasks.start(self._kill(member, context, result["id"]))
                link.close()

            context.on_leaving.append(untie)
        else:
            result = await self._forwarder.forward(*call, if_ready=if_ready)
        metrics.PASSED_ON.labels("claim").inc()
        return result

    async def _kill(self, member: Member, context: Context, sandbox_id: str) -> None:
        with suppress(VmpoolError):
            own = own_context(dataclasses.replace(context.caller, token=None))
            await self._forwarder.forward(member, own, "kill", {"sandbox": sandbox_id})


def _another_may_do(error: VmpoolError, request: Claim) -> bool:
    """Tells whether another node may be tried.

    A sandbox that nobody got the id of does no harm, but code must never run twice.
    """
    if isinstance(error, AtCapacity):
        return error.reason not in _FINAL
    is_lost = isinstance(error, SandboxGone) and error.reason == "node_lost"
    has_failed = is_lost or isinstance(error, HostError | DaemonUnavailable)
    return isinstance(error, Unreachable) or (isinstance(request, Create) and has_failed)
