"""The calls whose answers come from every node."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from vmpool import ids
from vmpool.cluster.nats_connection import NatsConnection
from vmpool.cluster.forwarder import Forwarder, caller_from_wire
from vmpool.cluster.members import SILENT_S, Member, Members
from vmpool.cluster.heartbeat import Heartbeat
from vmpool.errors import AtCapacity, SandboxGone, VmpoolError
from vmpool.host.bucket import Bucket
from vmpool.service.caller import Caller
from vmpool.service.api.context import Context
from vmpool.service.auth.keys import Credential
from vmpool.service.peers import Here

_SUMMED = ("ready", "starting", "waiting", "target", "sandboxes")


class FanOut:
    def __init__(self, members: Members, forwarder: Forwarder, nats: NatsConnection, reporter: Heartbeat) -> None:
        self._members = members
        self._forwarder = forwarder
        self._nats = nats
        self._reporter = reporter
        self._searches = Bucket(200, 200)

    async def list_all(self, context: Context, parameters: Any, here: Here) -> list[Any]:
        """It is whole, but for the nodes that are gone."""
        found: list[Any] = await here(parameters)
        for part in (await self._from_all(context, "list", parameters)).values():
            found += part
        return sorted(found, key=lambda shown: shown["created_at"])

    async def usage(self, context: Context, parameters: Any, here: Here) -> list[Any]:
        found: list[Any] = await here(parameters)
        parts = await self._from_those_at_hand(context, "usage", parameters)
        return found + [shown for part in parts.values() for shown in part]

    async def status(self, context: Context, parameters: Any, here: Here) -> dict[str, Any]:
        """The counts become the cluster's. What else is shown is this node's."""
        own: dict[str, Any] = await here(parameters)
        await self._members.table.catch_up()
        answers = await self._from_those_at_hand(context, "status", parameters)
        report, is_admin = self._reporter.report(), context.caller.admin
        nodes = [_node(report.name, report.address if is_admin else None, report.state, own)]
        for member in self._members:
            theirs, state = member.report, member.state
            if member not in answers and not (member.is_gone or member.missed_since) and state == "serving":
                state = "silent"
            if state != "stopped" or theirs.tenants:
                nodes.append(
                    _node(theirs.name, theirs.address if is_admin else None, state, answers.get(member))
                )
        pools: dict[str, dict[str, Any]] = {}
        for status in (own, *answers.values()):
            for name, pool in status["pools"].items():
                total = pools.setdefault(name, pool | dict.fromkeys(_SUMMED, 0))
                total |= {key: total[key] + pool[key] for key in _SUMMED}
                total["settled"] &= pool["settled"]
        counts = {
            key: sum(status[key] for status in (own, *answers.values())) for key in ("sandboxes", "paused")
        }
        cluster = {
            "name": self._nats.config.name,
            "node": report.name,
            "nats_error": self._nats.problem,
            "nodes": sorted(nodes, key=lambda node: node["name"]),
        }
        return own | counts | {"pools": pools, "cluster": cluster}

    async def quarantine(self, context: Context, parameters: Any, here: Here) -> dict[str, Any]:
        named = parameters.get("sandboxes")
        if not (context.caller.admin and named and isinstance(named, list)):
            outcome: dict[str, Any] = await here(parameters)
            for part in (await self._from_all(context, "quarantine", parameters)).values():
                outcome |= part
            return outcome
        by_node, outcome = defaultdict(list), {}
        for sandbox in named:
            by_node[await self._members.find(ids.tag_in_id(str(sandbox)))].append(sandbox)
        for member, own in by_node.items():
            share = parameters | {"sandboxes": own}
            outcome |= await (
                self._forwarder.carry(member, context, "quarantine", share) if member else here(share)
            )
        return outcome

    async def find_maker(self, context: Context) -> Member | None:
        """The node on which an earlier try of the call made a sandbox."""
        answers = await self._from_all(context, "node.has_made", {})
        return next((member for member, has_made in answers.items() if has_made), None)

    async def find_key(self, sandbox_id: str | None, proof: Credential) -> Caller | None:
        """A signed URL may not name its sandbox. Anybody can send one, so those searches are bounded."""
        question, context = {"sandbox": sandbox_id, "proof": proof}, self._forwarder.own_context()
        if sandbox_id is not None:
            owner = await self._members.find(ids.tag_in_id(sandbox_id))
            found = [await self._forwarder.carry(owner, context, "node.find_key", question)] if owner else []
        elif self._searches.take():
            found = list((await self._from_those_at_hand(context, "node.find_key", question)).values())
        else:
            raise AtCapacity("Too many signed URLs are being checked. Try again.", 1, "rate")
        return next(map(caller_from_wire, filter(None, found)), None)

    async def _from_all(self, context: Context, name: str, parameters: Any) -> dict[Member, Any]:
        async def ask(member: Member) -> None:
            try:
                answers[member] = await self._forwarder.carry(member, context, name, parameters)
            except SandboxGone as error:
                if error.reason != "node_lost":
                    raise

        answers: dict[Member, Any] = {}
        await self._members.table.catch_up()
        await _for_each(ask, (member for member in self._members if not member.is_gone))
        return answers

    async def _from_those_at_hand(self, context: Context, name: str, parameters: Any) -> dict[Member, Any]:
        async def ask(member: Member) -> None:
            with suppress(TimeoutError, VmpoolError):
                async with asyncio.timeout(SILENT_S):
                    answers[member] = await self._forwarder.carry(member, context, name, parameters, False)

        answers: dict[Member, Any] = {}
        await _for_each(ask, (member for member in self._members if not member.is_gone))
        return answers


async def _for_each(ask: Callable[[Member], Awaitable[None]], members: Iterable[Member]) -> None:
    request = [asyncio.ensure_future(ask(member)) for member in members]
    try:
        await asyncio.gather(*request)
    finally:
        for task in request:
            task.cancel()


def _node(name: str, address: str | None, state: str, status: dict[str, Any] | None) -> dict[str, Any]:
    """What only the node itself can say is None if it did not answer."""
    shown = {key: status and status.get(key) for key in ("version", "sandboxes", "paused", "pools", "host")}
    return {"name": name, "address": address, "state": state, **shown}
