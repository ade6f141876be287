"""Chooses the node for a claim: this one if it has a clone ready, else one that has, else one with room."""

import dataclasses
import random
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from vmpool import metrics
from vmpool.cluster.forwarder import Forwarder, Unreachable
from vmpool.cluster.fan_out import FanOut
from vmpool.cluster.members import Member, Members
from vmpool.cluster.snapshots import Snapshots, could_restore
from vmpool.errors import AtCapacity, DaemonUnavailable, HostError, SandboxGone, VmpoolError
from vmpool.host.tasks import Tasks
from vmpool.service.lifecycle.snapshots import key_of_snapshot
from vmpool.service.api.context import Context
from vmpool.service.peers import Here
from vmpool.service.service import Service

CLAIMS = ("create", "run_code", "run_command")
_TRIES = 3
_FINAL = ("quota", "rate", "claim_timeout")

_Choice = tuple[Member | None, bool]
"""A node, where None is this one, and whether it is wanted only if it has a clone ready."""


class Placement:
    def __init__(
        self, service: Service, members: Members, forwarder: Forwarder, gathering: FanOut, snapshots: Snapshots
    ) -> None:
        self.untying = Tasks()
        self._service = service
        self._members = members
        self._forwarder = forwarder
        self._gathering = gathering
        self._snapshots = snapshots

    def has_ready(self, pool: str) -> bool:
        pools = self._service.pools
        return pool in pools.supplies and pools[pool].ready_count > 0

    async def place(self, context: Context, name: str, parameters: dict[str, Any], here: Here) -> Any:
        pool, refusal = self._pool_for(context, parameters), None
        if context.call_id.is_repeat:
            if self._service.roster.made_by(context.caller, context.call_id.name):
                return await here(parameters)
            if maker := await self._gathering.find_maker(context):
                return await self._pass(maker, context, name, parameters, False)
            if name != "create":
                return await here(parameters)
        is_saved = parameters.get("snapshot") is not None
        # This is the usual case, and costs a claim no more than these checks.
        if not is_saved and self.has_ready(pool) and not self._service.unready:
            try:
                return await here(parameters)
            except AtCapacity as error:
                if error.reason in _FINAL:
                    raise
                refusal = error
        choices = self._for_snapshot(context, parameters) if is_saved else self._for_pool(pool, bool(refusal))
        async with aclosing(choices):  # type: ignore[type-var]
            async for member, if_ready in choices:
                try:
                    if member is None:
                        return await here(parameters)
                    pinned = parameters if is_saved else parameters | {"pool": pool}
                    return await self._pass(member, context, name, pinned, if_ready)
                except VmpoolError as error:
                    if not _another_may_do(error, name):
                        raise
                    if not (if_ready or (refusal and member) or isinstance(error, SandboxGone)):
                        refusal = error  # type: ignore[assignment]
        if refusal and not isinstance(refusal, Unreachable):
            raise refusal
        if pool not in self._service.pools.supplies and any(pool in m.report.pools for m in self._members):
            raise AtCapacity(f"No node that has the pool `{pool}` can take a sandbox now.", 1, "host_full")
        return await here(parameters)

    def _pool_for(self, context: Context, parameters: dict[str, Any]) -> str:
        """Empty if the request is at fault, which this node then explains."""
        if (wanted := parameters.get("pool")) is not None:
            return wanted if isinstance(wanted, str) and context.caller.may_use(wanted) else ""
        with suppress(VmpoolError):
            return self._service.claims.pool_name(context.caller, None, None)
        return min(context.caller.pools or (), default="")

    async def _for_pool(self, pool: str, was_refused: bool) -> AsyncIterator[_Choice]:
        """Each choice is made from the latest reports, less what this node has passed on since."""

        def candidates() -> list[Member]:
            open_to_it = (m for m in self._members if m.takes_claims and pool in m.report.pools)
            return [m for m in open_to_it if m.report.pools[pool].has_room and m not in tried]

        pools = self._service.pools
        may_wait_here = pool in pools.supplies and not (was_refused or self._service.unready)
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
        for _ in range(_TRIES + may_wait_here):
            found = random.sample(found := candidates(), len(found))
            least = min(found, key=lambda member: member.report.pools[pool].waiting, default=None)
            is_usable = may_wait_here and pool in pools.supplies and not pools[pool].is_failing
            if is_usable and not (least and least.report.pools[pool].waiting < pools[pool].waiting_count):
                may_wait_here = False
                yield None, False
            elif least:
                least.report.pools[pool].waiting += 1
                tried.append(least)
                yield least, False

    async def _for_snapshot(self, context: Context, parameters: dict[str, Any]) -> AsyncIterator[_Choice]:
        if not isinstance(name := parameters["snapshot"], str):
            return
        try:
            saved = await self._service.branching.find_snapshot(context.caller, name)
        except VmpoolError:
            return
        key, from_disk = key_of_snapshot(context.caller, name), parameters.get("from_disk") is True
        is_here, home = self._service.shelf.get(key) is saved, self._snapshots.home_of(key)
        able = [m for m in self._members if m.takes_claims and could_restore(m.report, saved, from_disk)]
        others: list[Member | None] = [m for m in random.sample(able, len(able)) if m.report.tag != home]
        at_home: list[Member | None] = [member for member in able if member.report.tag == home]
        if self._service.unready or not (is_here or self._snapshots.could_fetch(key, saved, from_disk)):
            order = at_home + others
        elif is_here:
            order = [None, *at_home, *others]
        else:
            # The node that has its files answers long before they could be here.
            self._snapshots.begin_fetch(key)
            order = [*at_home, None, *others]
        for member in order[: _TRIES + 1]:
            yield member, False

    async def _pass(
        self, member: Member, context: Context, name: str, parameters: dict[str, Any], if_ready: bool
    ) -> Any:
        call = (member, context, name, parameters, False)
        if name == "create" and parameters.get("tied"):
            link, result = await self._forwarder.carry_and_hold(*call, if_ready=if_ready)

            def untie() -> None:
                # The tie ended with the link, if that node has restarted since.
                if link.is_stale:
                    self.untying.start(self._kill(member, context, result["id"]))
                link.close()

            context.on_leaving.append(untie)
        else:
            result = await self._forwarder.carry(*call, if_ready=if_ready)
        metrics.PASSED_ON.labels("claim").inc()
        return result

    async def _kill(self, member: Member, context: Context, sandbox_id: str) -> None:
        with suppress(VmpoolError):
            own = self._forwarder.own_context()
            own.caller = dataclasses.replace(context.caller, token=None)
            await self._forwarder.carry(member, own, "kill", {"sandbox": sandbox_id})


def _another_may_do(error: VmpoolError, name: str) -> bool:
    """A sandbox that nobody got the id of does no harm, but code must never run twice."""
    if isinstance(error, AtCapacity):
        return error.reason not in _FINAL
    is_lost = isinstance(error, SandboxGone) and error.reason == "node_lost"
    return isinstance(error, Unreachable) or (
        name == "create" and (is_lost or isinstance(error, HostError | DaemonUnavailable))
    )
