"""Lets the pages of `server.allowed_origins` call the listener from a browser."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from vmpool.fronts.e2b.addresses import address_of
from vmpool.fronts.gate import HostCheck
from vmpool.service.service import Service

_EXPOSED = ("Mcp-Session-Id", "WWW-Authenticate", "Retry-After", "X-Next-Token")


class Cors:
    """Answers an allowed origin's preflight, which carries no token, and marks its other answers."""

    def __init__(self, app: ASGIApp, service: Service, host_check: HostCheck) -> None:
        self._app = app
        self._for_allowed = CORSMiddleware(
            app, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED
        )
        self._service = service
        self._host_check = host_check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_allowed = "origin" in headers and self._host_check.allows_origin(headers["origin"])
        # A guest's server answers for itself.
        if is_allowed and not ((address := address_of(self._service, headers)) and address.is_the_guests):
            await self._for_allowed(scope, receive, send)
        else:
            await self._app(scope, receive, send)
