"""MCP over streamable HTTP, inside the daemon."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.transport_security import TransportSecuritySettings
from starlette.types import ASGIApp

from vmpool import limits
from vmpool.agent.ticket import Ticket
from vmpool.client.awaitable import deliver
from vmpool.client.call import Call
from vmpool.errors import VmpoolError
from vmpool.fronts.mcp.server import ToolServer
from vmpool.service import methods
from vmpool.service.caller import Caller
from vmpool.service.context import Context
from vmpool.service.service import Service

T = TypeVar("T")


class _HttpBackend:
    """Calls the service in this process, as the holder of the request's token."""

    default_sandbox = "Without sandbox_id, each call gets a fresh sandbox; use create_sandbox to keep state."

    def __init__(self, service: Service) -> None:
        self._service = service

    async def verify_token(self, token: str) -> AccessToken | None:
        with suppress(VmpoolError):
            caller = await self._service.access.identify(token)
            # A session belongs to this name. A JWT is renewed while its session lasts.
            owner = caller.tenant if "." in token else hashlib.sha256(token.encode()).hexdigest()
            return AccessToken(token=token, client_id=owner, scopes=[], claims={"caller": caller})
        return None

    @property
    def may_list(self) -> bool:
        return _caller().may_list

    async def send(self, call: Call[T]) -> T:
        async def upload() -> AsyncIterator[bytes]:
            for block in call.upload or ():
                yield block

        context = Context(
            self._service,
            _caller(),
            lambda stream, data: deliver(call, stream, data),
            Ticket.new(),
            "mcp-http",
            upload(),
        )
        return call.parse(await methods.call(context, call.method, call.parameters))

    @asynccontextmanager
    async def sandbox(self, sandbox_id: str | None) -> AsyncIterator[str | None]:
        # One token may stand for many end users, so no sandbox is ever shared by default.
        yield sandbox_id


def _caller() -> Caller:
    token = get_access_token()
    assert token and token.claims
    caller: Caller = token.claims["caller"]
    return caller


@asynccontextmanager
async def mcp_app(service: Service) -> AsyncIterator[ASGIApp]:
    """The listener's gate has checked the token, the Host and the Origin before this sees a request."""
    backend = _HttpBackend(service)
    auth = AuthSettings.model_validate({"issuer_url": "http://localhost", "resource_server_url": None})
    tools = ToolServer(backend, token_verifier=backend, auth=auth)
    app = tools.streamable_http_app(
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        max_request_body_size=2 * limits.MAX_CODE_BYTES,
    )
    async with tools.session_manager.run():
        yield app
