"""Runs the HTTP listener: MCP, remote RPC, E2B's API and metrics behind a token, and a few public routes."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, Router, WebSocketRoute
from starlette.types import ASGIApp
from starlette.websockets import WebSocket

from vmpool.config import Config
from vmpool.fronts.accepting import Acceptor
from vmpool.fronts.cors import Cors
from vmpool.fronts.e2b import openapi
from vmpool.fronts.e2b.front import E2bFront
from vmpool.fronts.e2b.upgrades import upgrade_protocol
from vmpool.fronts.gate import METADATA_PATH, METRICS_PATH, Gate, HostCheck, caller_of
from vmpool.fronts.http_connection import KEEP_ALIVE_S, HttpConnection
from vmpool.fronts.mcp.http import mcp_app
from vmpool.fronts.rpc import RpcFront
from vmpool.fronts.tls import Certificate, load_tls
from vmpool.fronts.websocket import serve_websocket
from vmpool.host.tasks import Tasks, in_thread
from vmpool.rpc import wire
from vmpool.service.gauges import exposition
from vmpool.service.service import Service


class _EmbeddedServer(uvicorn.Server):
    """Runs uvicorn without its signal handlers."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _routes(service: Service, rpc: RpcFront, mcp: ASGIApp, host: str, port: int) -> ASGIApp:
    async def health(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readiness(_: Request) -> Response:
        return PlainTextResponse(f"{service.unready or 'ok'}\n", 503 if service.unready else 200)

    async def description(_: Request) -> Response:
        return JSONResponse(await in_thread(openapi.document), headers={"Access-Control-Allow-Origin": "*"})

    async def resource_metadata(_: Request) -> Response:
        if not (oauth := service.config.now.oauth):
            return PlainTextResponse("This daemon takes no OAuth tokens.\n", 404)
        document = {
            "resource": oauth.resource,
            "resource_name": "vmpool",
            "authorization_servers": [oauth.issuer],
            "bearer_methods_supported": ["header"],
            **({"scopes_supported": oauth.advertised_scopes} if oauth.advertised_scopes else {}),
        }
        return JSONResponse(document, headers={"Access-Control-Allow-Origin": "*"})

    async def metrics(request: Request) -> Response:
        if not (caller_of(request).admin or caller_of(request).metrics_only):
            return PlainTextResponse("This needs a token made with --metrics or --admin.\n", 403)
        return Response(exposition(service), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def remote_calls(websocket: WebSocket) -> None:
        await serve_websocket(rpc, websocket)

    private = [Route(METRICS_PATH, metrics), WebSocketRoute(wire.WEBSOCKET_PATH, remote_calls)]
    public = [
        Route("/healthz", health),
        Route("/readyz", readiness),
        Route("/openapi.json", description),
        Route(METADATA_PATH + "{resource:path}", resource_metadata),
    ]
    host_check = HostCheck(service, host, port)
    gate = Gate(Router(private, redirect_slashes=False, default=mcp), service, host_check)
    front = E2bFront(Router(public, redirect_slashes=False, default=gate), rpc.api, host_check)
    return Cors(front, service, host_check)


async def _prepare_certificate(certificate: Certificate, config: Config) -> Callable[[], None]:
    return partial(setattr, certificate, "current", await in_thread(lambda: load_tls(config.server)))


@asynccontextmanager
async def serving_http(
    listener: socket.socket, certificate: Certificate | None, rpc: RpcFront
) -> AsyncIterator[None]:
    """Serves HTTP on the listener until the block ends."""
    service = rpc.api.service
    assert service.http_address
    host, _, port = service.http_address.rpartition(":")
    if certificate:
        service.reloader.front_steps.append(partial(_prepare_certificate, certificate))
    splices = Tasks()
    async with mcp_app(rpc.api) as mcp:
        settings = uvicorn.Config(
            _routes(service, rpc, mcp, host, int(port)),
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=1,
            timeout_keep_alive=KEEP_ALIVE_S,
            # The other parser sets no limit on a request's head.
            http="h11",
            ws=upgrade_protocol(service, splices),
            ws_max_size=wire.MESSAGE_BYTES,
            ws_per_message_deflate=False,
            # A client that is behind with its reading answers no ping.
            ws_ping_timeout=None,
        )
        server = _EmbeddedServer(settings)
        serving = asyncio.create_task(server.serve(sockets=[]))
        serve = partial(
            HttpConnection, buffers=service.local.buffers, config=settings, server_state=server.server_state
        )
        acceptor = Acceptor(listener, certificate.listening if certificate else None, serve)
        try:
            yield
        finally:
            acceptor.close()
            server.should_exit = True
            await serving
            splices.cancel()
            await splices.wait()
