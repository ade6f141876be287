"""Asks several nodes at once."""

import asyncio
from collections import ChainMap, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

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

        async def ask(member: Member) -> Any:
            try:
                return await self._forwarder.forward(member, context, name, parameters)
            except SandboxGone as error:
                if error.reason != "node_lost":
                    raise

        await self._members.table.catch_up()
        return await self._answers(ask)

    async def ask_reachable(self, context: Context, name: str, parameters: Any) -> dict[Member, Any]:
        """Returns the answers that come within a few seconds."""

        async def ask(member: Member) -> Any:
            with suppress(TimeoutError, VmpoolError):
                async with asyncio.timeout(SILENT_S):
                    return await self._forwarder.forward(member, context, name, parameters, patient=False)

        return await self._answers(ask)

    async def ask_owners(
        self, context: Context, name: str, request: Quarantine, here: RunHere
    ) -> dict[str, Any]:
        """Gives each node the part of a request that names its sandboxes, and joins the answers."""
        if not request.sandboxes:
            parts = [await here(request), *(await self.ask_all(context, name, request.given)).values()]
            return dict(ChainMap(*parts))
        by_node, outcome = defaultdict(list), dict[str, Any]()
        for sandbox_id in request.sandboxes:
            by_node[await self._members.owner_of(sandbox_id)].append(sandbox_id)
        for member, own in by_node.items():
            part = request.model_copy(update={"sandboxes": own})
            asking = self._forwarder.forward(member, context, name, part.given) if member else here(part)
            outcome |= await asking
        return outcome

    async def find_maker(self, context: Context) -> Member | None:
        """Returns the node on which an earlier try of the call made a sandbox."""
        answers = await self.ask_all(context, "node.has_made", {})
        return next((member for member, has_made in answers.items() if has_made), None)

    async def find_key(self, sandbox_id: str | None, credential: Credential) -> Caller | None:
        """Finds a key's holder. A signed URL may not name its sandbox, and those searches are bounded."""
        question = {"sandbox": sandbox_id, "proof": credential}
        if sandbox_id is not None:
            owner = await self._members.owner_of(sandbox_id)
            found = owner and await self._forwarder.ask(owner, "node.find_key", question, patient=True)
        elif self._searches.take():
            answers = await self.ask_reachable(own_context(), "node.find_key", question)
            found = next(iter(answers.values()), None)
        else:
            raise AtCapacity("Too many signed URLs are being checked. Try again.", 1, "rate")
        return caller_from_wire(found) if found else None

    async def _answers(self, ask: Callable[[Member], Awaitable[Any]]) -> dict[Member, Any]:
        """Asks every node that is not gone, and leaves out the answers that are None."""
        asking = {member: asyncio.ensure_future(ask(member)) for member in self._members.present()}
        try:
            await asyncio.gather(*asking.values())
        finally:
            for task in asking.values():
                task.cancel()
        return {member: task.result() for member, task in asking.items() if task.result() is not None}
