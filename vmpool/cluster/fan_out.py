"""Asks several nodes at once."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from vmpool import ids
from vmpool.cluster.forwarder import Forwarder, caller_from_wire, own_context
from vmpool.cluster.members import SILENT_S, Member, Members
from vmpool.errors import AtCapacity, SandboxGone, VmpoolError
from vmpool.host.token_bucket import TokenBucket
from vmpool.rpc.requests import Quarantine
from vmpool.service.api.context import Context
from vmpool.service.api.dispatch import RunHere
from vmpool.service.auth.keys import Credential
from vmpool.service.caller import Caller


class FanOut:
    """Makes the calls whose answers come from more than one node."""

    def __init__(self, members: Members, forwarder: Forwarder) -> None:
        self._members = members
        self._forwarder = forwarder
        self._searches = TokenBucket(200, 200)

    async def ask_all(self, context: Context, name: str, parameters: Any) -> dict[Member, Any]:
        """Returns the answer of every other node, but for those that are gone."""
        answers: dict[Member, Any] = {}

        async def ask(member: Member) -> None:
            try:
                answers[member] = await self._forwarder.forward(member, context, name, parameters)
            except SandboxGone as error:
                if error.reason != "node_lost":
                    raise

        await self._members.table.catch_up()
        await self._for_each(ask)
        return answers

    async def ask_reachable(self, context: Context, name: str, parameters: Any) -> dict[Member, Any]:
        """Returns the answers that come within a few seconds."""
        answers: dict[Member, Any] = {}

        async def ask(member: Member) -> None:
            with suppress(TimeoutError, VmpoolError):
                async with asyncio.timeout(SILENT_S):
                    answers[member] = await self._forwarder.forward(member, context, name, parameters, False)

        await self._for_each(ask)
        return answers

    async def ask_owners(
        self, context: Context, name: str, request: Quarantine, here: RunHere
    ) -> dict[str, Any]:
        """Gives each node the part of a request that names its sandboxes, and joins the answers."""
        parameters = request.model_dump(exclude_unset=True)
        if not request.sandboxes:
            outcome: dict[str, Any] = await here(request)
            for part in (await self.ask_all(context, name, parameters)).values():
                outcome |= part
            return outcome
        by_node, outcome = defaultdict(list), {}
        for sandbox_id in request.sandboxes:
            by_node[await self._members.find(ids.tag_in_id(sandbox_id))].append(sandbox_id)
        for member, own in by_node.items():
            if member:
                outcome |= await self._forwarder.forward(
                    member, context, name, parameters | {"sandboxes": own}
                )
            else:
                outcome |= await here(request.model_copy(update={"sandboxes": own}))
        return outcome

    async def find_maker(self, context: Context) -> Member | None:
        """Returns the node on which an earlier try of the call made a sandbox."""
        answers = await self.ask_all(context, "node.has_made", {})
        return next((member for member, has_made in answers.items() if has_made), None)

    async def find_key(self, sandbox_id: str | None, credential: Credential) -> Caller | None:
        """Finds a key's holder. A signed URL may not name its sandbox, and those searches are bounded."""
        question, context = {"sandbox": sandbox_id, "proof": credential}, own_context()
        if sandbox_id is not None:
            owner = await self._members.find(ids.tag_in_id(sandbox_id))
            found = (
                [await self._forwarder.forward(owner, context, "node.find_key", question)] if owner else []
            )
        elif self._searches.take():
            found = list((await self.ask_reachable(context, "node.find_key", question)).values())
        else:
            raise AtCapacity("Too many signed URLs are being checked. Try again.", 1, "rate")
        return next(map(caller_from_wire, filter(None, found)), None)

    async def _for_each(self, ask: Callable[[Member], Awaitable[None]]) -> None:
        asking = [asyncio.ensure_future(ask(member)) for member in self._members if not member.is_gone]
        try:
            await asyncio.gather(*asking)
        finally:
            for task in asking:
                task.cancel()
