"""Carries a caller's call to another node, and picks it up again if that node restarts."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterable
from contextlib import nullcontext, suppress
from typing import Any

from vmpool import errors
from vmpool.agent.call_id import CallId
from vmpool.client import wire
from vmpool.cluster.links import DIAL_S, ConnectionLost, Link, Links
from vmpool.cluster.members import Member
from vmpool.errors import AtCapacity, BadRequest, DaemonUnavailable, call_lost
from vmpool.service.caller import DAEMON, Caller
from vmpool.service.api.context import Context
from vmpool.service.service import Service

_PAUSE_S = 0.1
_MAX_BREAKS = 10
_UPLOADS = "file.write"


class Unreachable(DaemonUnavailable):
    """The call was not sent."""


def caller_to_wire(caller: Caller) -> dict[str, Any]:
    return vars(caller) | {"pools": None if caller.pools is None else list(caller.pools)}


def caller_from_wire(fields: dict[str, Any]) -> Caller:
    """A field from a newer node may narrow the caller's rights, so it is never just dropped."""
    known = {field.name for field in dataclasses.fields(Caller)}
    if any(fields[name] for name in fields.keys() - known):
        raise errors.HostError("The call came from a newer node. Upgrade this one.")
    own = {name: fields[name] for name in known & fields.keys()}
    own["pools"] = None if own["pools"] is None else frozenset(own["pools"])
    return Caller(**own)


class _Call:
    def __init__(self, context: Context, name: str, parameters: Any, about: dict[str, Any]) -> None:
        self.context = context
        self.may_have_run = context.call_id.is_repeat
        self.has_uploaded = False
        self._name = name
        self._parameters = parameters
        self._about = about
        self._sent_at = time.monotonic() - (context.call_id.sent_ago_s or 0)
        self._delivered = context.call_id.delivered

    async def send(self, link: Link) -> list[Any]:
        """Gives the reply."""
        upload = self.context.upload if self._name == _UPLOADS else None
        link.write(self._request(upload is not None))
        if upload is None:
            return await self._reply(link)
        sending = asyncio.create_task(self._upload(link, upload))
        try:
            return await self._reply(link)
        except ConnectionLost:
            if sending.done():
                sending.result()
            raise
        finally:
            sending.cancel()

    def _request(self, uploads: bool) -> bytes:
        about = self._about
        if self.may_have_run:
            about = about | {"sent_ago_s": time.monotonic() - self._sent_at, "delivered": self._delivered}
        try:
            return wire.frame([wire.VERSION, self._name, self._parameters, None, uploads, about])
        except (OverflowError, TypeError, ValueError) as error:
            raise BadRequest(
                f"Bad request: it holds a value that cannot be sent ({type(error).__name__})."
            ) from None

    async def _reply(self, link: Link) -> list[Any]:
        while (message := await link.read())[0] not in (wire.RESULT, wire.ERROR):
            if message[0] == wire.EVENT:
                _, stream, data, self._delivered = message
                self.context.call_id.position = self._delivered
                if (behind := self.context.emit(stream, data)) is not None:
                    await behind
        return message

    async def _upload(self, link: Link, blocks: AsyncIterable[bytes]) -> None:
        """If the caller's side fails, the link is closed, so that no file is left half written."""
        self.has_uploaded = True
        try:
            with suppress(ConnectionLost):
                async for block in blocks:
                    link.write(wire.frame(block))
                    await link.drain()
                link.write(wire.frame(None))
        except Exception:
            link.close()
            raise


class Forwarder:
    def __init__(self, service: Service, links: Links, own_name: str) -> None:
        self.under_way = 0
        """Calls that end by themselves."""
        self._service = service
        self._links = links
        self._own_name = own_name

    async def carry(
        self, member: Member, context: Context, name: str, parameters: Any, patient: bool = True, **more: Any
    ) -> Any:
        link, result = await self.carry_and_hold(member, context, name, parameters, patient, **more)
        self._links.give_back(link)
        return result

    async def ask(self, member: Member, name: str, parameters: Any, patient: bool = False) -> Any:
        """A question of this node's own."""
        return await self.carry(member, self.own_context(), name, parameters, patient)

    def own_context(self) -> Context:
        return Context(self._service, DAEMON, lambda *_: None, CallId.new(), "node")

    async def carry_and_hold(
        self, member: Member, context: Context, name: str, parameters: Any, patient: bool = True, **more: Any
    ) -> tuple[Link, Any]:
        """The link is then the caller's. Unless `patient`, only a call that was sent is tried again."""
        about = {
            "call": context.call_id.name,
            "trace": context.trace or "",
            "caller": caller_to_wire(context.caller),
            "front": context.front,
            "via": self._own_name,
            **more,
        }
        is_finite, token = name != "tie", None if context.caller.by_key else context.caller.token
        call = _Call(context, name, parameters, about)
        self.under_way += is_finite
        try:
            async with self._service.access.while_valid(token) if token else nullcontext():
                return await self._try_until_answered(member, call, patient)
        finally:
            self.under_way -= is_finite

    async def _try_until_answered(self, member: Member, call: _Call, patient: bool) -> tuple[Link, Any]:
        failing_since, breaks = time.monotonic(), 0
        while not member.is_lost:
            link = None
            try:
                link = await self._links.take(member)
                reply = await call.send(link)
                if reply[0] == wire.RESULT:
                    held, link = link, None
                    return held, reply[1]
                error = errors.from_wire(reply[1])
                if not call.has_uploaded:
                    self._links.give_back(link)
                    link = None
                # After a break, this error would wrongly say that nothing ran.
                if not (
                    isinstance(error, AtCapacity) and (breaks or (patient and error.reason == "restarting"))
                ):
                    raise error
            except ConnectionLost:
                if link:
                    call.may_have_run, breaks, failing_since = True, breaks + 1, time.monotonic()
                    member.miss(failing_since)
            finally:
                if link:
                    link.close()
            if member.is_gone:
                break
            is_late = time.monotonic() - failing_since > member.patience_s + DIAL_S
            if is_late or call.has_uploaded or breaks > _MAX_BREAKS or not (patient or breaks):
                problem = f"Node {member.report.name} cannot be reached from {self._own_name}"
                raise (
                    call_lost(problem)
                    if breaks or call.has_uploaded
                    else Unreachable(f"{problem}. Try again.")
                )
            await asyncio.sleep(_PAUSE_S)
        if not (patient or breaks):
            raise Unreachable(f"Node {member.report.name} is gone.")
        raise member.as_error()
