"""Serves MCP over streamable HTTP, inside the daemon."""

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.transport_security import TransportSecuritySettings
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vmpool import limits
from vmpool.agent.call_id import CallId
from vmpool.client.awaitable import deliver
from vmpool.client.call import Call, raw
from vmpool.client.calls import SandboxAddress
from vmpool.fronts.e2b.transfer import signed_download
from vmpool.fronts.gate import caller_of, is_local, origin_of
from vmpool.fronts.mcp.backend import OWN_SANDBOX
from vmpool.fronts.mcp.intake import Intake
from vmpool.fronts.mcp.server import ToolServer
from vmpool.fronts.mcp.waiting import current_call
from vmpool.host.keyed_lock import KeyedLock
from vmpool.service.api.context import Context
from vmpool.service.api.dispatch import Api
from vmpool.service.caller import Caller

T = TypeVar("T")

_NO_REPLY_S = 0.01
_LINK_S = 600
_request = ContextVar[HTTPConnection]("request")


class _AfterReply:
    """Defers work until a reply has been sent.

    The SDK takes several turns of the loop to send a reply, so the next turn would be too soon.
    """

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], object]] = deque()

    def add(self, work: Callable[[], object]) -> None:
        self._waiting.append(work)
        asyncio.get_running_loop().call_later(_NO_REPLY_S, self.run)

    def run(self) -> None:
        while self._waiting:
            self._waiting.popleft()()


class _HttpBackend:
    """Calls the service in this process, as the holder of the request's token."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._creating = KeyedLock()
        self.after_reply = _AfterReply()
        self.calls: set[asyncio.Task[Any]] = set()

    async def verify_token(self, token: str) -> AccessToken | None:
        caller = caller_of(_request.get()).as_a_model()
        # A session belongs to this name. A JWT is renewed while its session lasts.
        owner = caller.tenant if "." in token else hashlib.sha256(token.encode()).hexdigest()
        request = _request.get()
        claims = {
            "caller": caller,
            "is_local": is_local(request),
            "owner": owner,
            "origin": origin_of(request.scope),
            "bytes": request.scope["vmpool.request_bytes"],
        }
        return AccessToken(token=token, client_id=owner, scopes=[], claims=claims)

    @property
    def client(self) -> str:
        return str(_claims()["owner"])

    @property
    def default_sandbox(self) -> str | None:
        return OWN_SANDBOX if _caller().is_scoped else None

    @property
    def hidden_tools(self) -> set[str]:
        hidden = set() if _caller().may_list else {"list_sandboxes"}
        return hidden | {"create_sandbox", "fork_sandbox"} if _caller().sandbox else hidden

    async def export(self, box: SandboxAddress, path: str) -> str:
        """Returns a signed link, which also lapses with the token."""
        sandbox = await self.send(raw("connect", sandbox=box.id, term_s=_LINK_S))
        # The link cannot resume a sandbox that has gone idle.
        lasts_s = int(min(_LINK_S, sandbox["idle_timeout_s"]))
        link = _claims()["origin"] + signed_download(path, sandbox["key"], int(time.time()) + lasts_s)
        return f"Give the user this link, which works for {lasts_s} s: {link}"

    async def list_sandboxes(self) -> list[dict[str, Any]]:
        # A request here need belong to no session, so it is the token that has been given this right.
        found: list[dict[str, Any]] = await self.send(raw("list"))
        return found

    async def send(self, call: Call[T], caller: Caller | None = None) -> T:
        async def upload() -> AsyncIterator[bytes]:
            for block in call.upload or ():
                yield block

        claims = _claims()
        context = Context(
            caller or claims["caller"],
            lambda stream, data: deliver(call, stream, data),
            CallId.new(),
            "mcp-http",
            upload(),
            for_a_model=True,
            is_local=claims["is_local"],
            request_bytes=claims["bytes"],
            after_reply=self.after_reply.add,
        )
        # The SDK cancels again at every turn of the loop, which would spin a call that cannot end at once.
        task = asyncio.create_task(self._api.call(context, call.method, call.parameters))
        self.calls.add(task)
        task.add_done_callback(self._forget)
        try:
            return call.parse(await asyncio.shield(task))
        finally:
            task.cancel()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self.calls.discard(task)
        if not task.cancelled():
            task.exception()

    @asynccontextmanager
    async def sandbox(self, sandbox_id: str | None) -> AsyncIterator[str | None]:
        # A tenant's own token may stand for many end users, so its calls share no sandbox by default.
        caller = _caller()
        yield (
            sandbox_id or caller.sandbox or (await self._sandbox_of_label(caller) if caller.labels else None)
        )

    async def _sandbox_of_label(self, caller: Caller) -> str:
        """Returns the oldest sandbox that has the token's labels, and makes one if there is none."""
        async with self._creating[caller.tenant, frozenset(caller.labels.items())]:
            found = await self.send(raw("list"), replace(caller, may_list=True))
            if usable := [sandbox for sandbox in found if not sandbox["quarantine"]]:
                return str(min(usable, key=lambda sandbox: sandbox["created_at"])["id"])
            made = await self.send(raw("create"))
        current_call.get().notes.append("This is a new sandbox. Your later calls share it.")
        return str(made["id"])


def _caller() -> Caller:
    caller: Caller = _claims()["caller"]
    return caller


def _claims() -> dict[str, Any]:
    token = get_access_token()
    assert token and token.claims
    return token.claims


@asynccontextmanager
async def mcp_app(api: Api) -> AsyncIterator[ASGIApp]:
    """Yields the MCP app.

    The listener's gate has checked the token, the Host and the Origin before this sees a request.
    """
    backend = _HttpBackend(api)
    auth = AuthSettings.model_validate({"issuer_url": "http://localhost", "resource_server_url": None})
    tools = ToolServer(backend, token_verifier=backend, auth=auth)
    app = tools.streamable_http_app(
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        max_request_body_size=limits.MAX_BODY_BYTES,
        # `Intake` bounds each tenant's. One bound for all would let a tenant lock the others out.
        max_sessions=None,
    )

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_then_run_deferred(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.body":
                backend.after_reply.run()

        _request.set(HTTPConnection(scope))
        await app(scope, receive, send_then_run_deferred)

    try:
        async with tools.session_manager.run():
            yield Intake(serve, tools.session_manager, api.service.local)
    finally:
        await asyncio.gather(*backend.calls, return_exceptions=True)
        backend.after_reply.run()
