"""Forwards a caller's call to another node, and picks it up again if that node restarts."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterable
from contextlib import nullcontext, suppress
from typing import Any

from vmpool import errors
from vmpool.agent.call_id import CallId
from vmpool.cluster.links import DIAL_S, ConnectionLost, Link, Links
from vmpool.cluster.members import Member
from vmpool.errors import AtCapacity, BadRequest, DaemonUnavailable, call_lost
from vmpool.rpc import wire
from vmpool.service.api.context import Context
from vmpool.service.api.method import METHODS
from vmpool.service.auth.authenticator import Authenticator
from vmpool.service.caller import DAEMON, Caller

_PAUSE_S = 0.1
_MAX_BREAKS = 10


class Unreachable(DaemonUnavailable):
    """Says that the call was not sent."""


def own_context(caller: Caller = DAEMON) -> Context:
    """Returns the context of a call that this node makes for itself."""
    return Context(caller, lambda *_: None, CallId.new(), "node")


def caller_to_wire(caller: Caller) -> dict[str, Any]:
    """Returns a caller as plain data."""
    return vars(caller) | {"pools": None if caller.pools is None else list(caller.pools)}


def caller_from_wire(fields: dict[str, Any]) -> Caller:
    """Reads a caller. A field from a newer node may narrow its rights, so it is never just dropped."""
    known = {field.name for field in dataclasses.fields(Caller)}
    if any(fields[name] for name in fields.keys() - known):
        raise errors.HostError("The call came from a newer node. Upgrade this one.")
    own = {name: fields[name] for name in known & fields.keys()}
    own["pools"] = None if own["pools"] is None else frozenset(own["pools"])
    return Caller(**own)


class _Call:
    """Holds one forwarded call across its tries."""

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
        """Sends the call on a link, and returns the reply."""
        upload = self.context.upload if self._name in METHODS and METHODS[self._name].uploads else None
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
            problem = f"it holds a value that cannot be sent ({type(error).__name__})"
            raise BadRequest(f"Bad request: {problem}.") from None

    async def _reply(self, link: Link) -> list[Any]:
        while (message := await link.read())[0] not in (wire.RESULT, wire.ERROR):
            if message[0] == wire.EVENT:
                _, stream, data, self._delivered = message
                self.context.call_id.position = self._delivered
                if (behind := self.context.emit(stream, data)) is not None:
                    await behind
        return message

    async def _upload(self, link: Link, blocks: AsyncIterable[bytes]) -> None:
        """Passes an upload on.

        If the caller's side fails, it closes the link, so that no file is half written.
        """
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
    """Makes calls on other nodes, as their callers."""

    def __init__(self, auth: Authenticator, links: Links, own_name: str) -> None:
        self.under_way: set[_Call] = set()
        """The calls that will end by themselves."""
        self._auth = auth
        self._links = links
        self._own_name = own_name

    async def forward(
        self, member: Member, context: Context, name: str, parameters: Any, patient: bool = True, **more: Any
    ) -> Any:
        """Makes a call on another node, and returns its result.

        Unless `patient`, only a call that was sent is tried again. `more` goes into its `about`.
        """
        link, result = await self.forward_and_hold(member, context, name, parameters, patient, **more)
        self._links.give_back(link)
        return result

    async def ask(self, member: Member, name: str, parameters: Any, patient: bool = False) -> Any:
        """Asks a question of this node's own."""
        return await self.forward(member, own_context(), name, parameters, patient)

    async def forward_and_hold(
        self, member: Member, context: Context, name: str, parameters: Any, patient: bool = True, **more: Any
    ) -> tuple[Link, Any]:
        """Does as `forward` does, and also returns the link, which the caller must then close."""
        about = {
            "call": context.call_id.name,
            "trace": context.trace or "",
            "caller": caller_to_wire(context.caller),
            "front": context.front,
            "for_a_model": context.for_a_model,
            "via": self._own_name,
            "local": context.is_local and member.is_on_this_host,
            **more,
        }
        token = None if context.caller.by_key else context.caller.token
        call = _Call(context, name, parameters, about)
        if not (name in METHODS and METHODS[name].endless):
            self.under_way.add(call)
        try:
            async with self._auth.while_valid(token) if token else nullcontext():
                return await self._try_until_answered(member, call, patient)
        finally:
            self.under_way.discard(call)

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
                # After a break, AtCapacity would wrongly say that nothing ran.
                is_restarting = isinstance(error, AtCapacity) and error.reason == "restarting"
                if not (isinstance(error, AtCapacity) and breaks) and not (patient and is_restarting):
                    raise error
            except ConnectionLost:
                if link:
                    call.may_have_run, breaks, failing_since = True, breaks + 1, time.monotonic()
                    member.note_silence(failing_since)
            finally:
                if link:
                    link.close()
            if member.is_gone:
                break
            is_late = time.monotonic() - failing_since > member.patience_s + DIAL_S
            if is_late or call.has_uploaded or breaks > _MAX_BREAKS or not (patient or breaks):
                problem = f"Node {member.report.name} cannot be reached from {self._own_name}"
                if breaks or call.has_uploaded:
                    raise call_lost(problem)
                raise Unreachable(f"{problem}. Try again.")
            await asyncio.sleep(_PAUSE_S)
        if not (patient or breaks):
            raise Unreachable(f"Node {member.report.name} is gone.")
        raise member.as_error()
