"""The HTTP listener: MCP at /mcp behind a bearer token, and /healthz."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from vmpool import limits
from vmpool.client.awaitable import deliver
from vmpool.client.call import Call
from vmpool.config import ServerConfig, split_address
from vmpool.fronts.mcp.server import ToolServer
from vmpool.service import methods
from vmpool.service.caller import Caller
from vmpool.service.context import Context
from vmpool.service.service import Service
from vmpool.service.tokens import Tokens

T = TypeVar("T")


class _HttpBackend:
    """Calls the service in this process, as the holder of the request's token."""

    default_sandbox = "Without sandbox_id, each call gets a fresh sandbox; use create_sandbox to keep state."

    def __init__(self, service: Service, tokens: Tokens) -> None:
        self._service = service
        self._tokens = tokens

    async def verify_token(self, token: str) -> AccessToken | None:
        if verified := self._tokens.verify(token):
            return AccessToken(token=token, client_id=verified[0], scopes=[], claims={"caller": verified[1]})
        return None

    @property
    def may_list(self) -> bool:
        return _caller().may_list

    async def send(self, call: Call[T]) -> T:
        async def upload() -> AsyncIterator[bytes]:
            for block in call.upload or ():
                yield block

        context = Context(
            self._service, _caller(), lambda stream, data: deliver(call, stream, data), upload()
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


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _security(config: ServerConfig, host: str, port: int) -> TransportSecuritySettings:
    own = [host, "localhost", "127.0.0.1", "[::1]"]
    return TransportSecuritySettings(
        allowed_hosts=[pattern for name in (*own, *config.allowed_hosts) for pattern in (name, f"{name}:*")],
        allowed_origins=[*(f"http://{name}:{port}" for name in own), *config.allowed_origins],
    )


async def _health(_: Request) -> PlainTextResponse:
    return PlainTextResponse("ok\n")


@asynccontextmanager
async def serving_http(
    listener: socket.socket, config: ServerConfig, service: Service, tokens: Tokens
) -> AsyncIterator[None]:
    host, port = split_address(config.listen or "")[0], listener.getsockname()[1]
    host = f"[{host}]" if ":" in host else host
    service.http_address = f"{host}:{port}"
    backend = _HttpBackend(service, tokens)
    auth = AuthSettings.model_validate({"issuer_url": "http://localhost", "resource_server_url": None})
    tools = ToolServer(backend, token_verifier=backend, auth=auth)
    mcp_app = tools.streamable_http_app(
        transport_security=_security(config, host, port), max_request_body_size=2 * limits.MAX_CODE_BYTES
    )
    app = Starlette(routes=[Route("/healthz", _health), Mount("/", mcp_app)])
    server = _EmbeddedServer(
        uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, timeout_graceful_shutdown=1)
    )
    async with tools.session_manager.run():
        serving = asyncio.create_task(server.serve(sockets=[listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await serving
