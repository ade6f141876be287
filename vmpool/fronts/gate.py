"""Checks the Host, the Origin and the token on every route of the listener that is not public."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vmpool import metrics
from vmpool.config.fields import is_loopback
from vmpool.errors import AtCapacity, HostError, NotAllowed
from vmpool.fronts.http_connection import connection_of
from vmpool.service.caller import Caller, LacksScope
from vmpool.service.service import Service

METADATA_PATH = "/.well-known/oauth-protected-resource"
METRICS_PATH = "/metrics"


def origin_of(scope: Scope) -> str:
    """Returns the scheme and the host by which a client came, for a link that is given back to it."""
    connection = HTTPConnection(scope)
    url = connection.base_url
    # Anybody may claim this, since it changes only their own link.
    is_secured = connection.headers.get("x-forwarded-proto", "").startswith("https")
    return str(url.replace(scheme="https") if is_secured else url).rstrip("/")


class Refusal(Exception):
    """Carries the HTTP status, the message and any OAuth error of a refused request."""

    def __init__(self, status: int, message: str, error: str | None = None) -> None:
        self.status = status
        self.message = message
        self.error = error


def caller_of(connection: HTTPConnection) -> Caller:
    """Returns the caller that the gate has authenticated."""
    caller: Caller = connection.scope["vmpool.caller"]
    return caller


def is_local(connection: HTTPConnection) -> bool:
    """Tells whether a request is from this host. One through a proxy here has another Host."""
    with suppress(ValueError):
        host = urlsplit(f"//{connection.headers.get('host', '')}").hostname or ""
        return bool(connection.client and is_loopback(connection.client.host) and is_loopback(host))
    return False


class HostCheck:
    """Checks a request's Host and Origin against those that are allowed."""

    def __init__(self, service: Service, host: str, port: int) -> None:
        self._service = service
        self._own_names = [host, "localhost", "127.0.0.1", "[::1]"]
        self._port = port

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises `Refusal` for a foreign Host or Origin.

        A page in a browser must not reach a listener on loopback under a name or an origin of its own.
        """
        config = self._service.config.now
        server, host = config.server, headers.get("host", "").lower()
        public = [urlsplit(config.oauth.resource).netloc] if config.oauth else []
        if config.e2b.domain:
            public.append(f"api.{config.e2b.domain.partition(':')[0]}")
        names = (name.lower() for name in (*self._own_names, *server.allowed_hosts, *public))
        # With TLS, no browser would get this far under a name that is not in the certificate.
        if not (
            server.tls_cert or any(_matches(host, f"{name}:*") or _matches(host, name) for name in names)
        ):
            raise Refusal(421, "This Host is not the daemon's. Add it to server.allowed_hosts.")
        if (origin := headers.get("origin")) is not None and not self.allows_origin(origin):
            raise Refusal(403, "This Origin is not allowed. Add it to server.allowed_origins.")

    def allows_origin(self, origin: str) -> bool:
        """Tells whether an origin is the listener's own, or one that the operator has named."""
        server = self._service.config.now.server
        own = (f"{'https' if server.tls_cert else 'http'}://{name}:{self._port}" for name in self._own_names)
        return any(_matches(origin, allowed) for allowed in (*own, *server.allowed_origins))


class Gate:
    """Wraps an app, and passes on only requests with an allowed Host and Origin and a valid token."""

    def __init__(self, app: ASGIApp, service: Service, host_check: HostCheck) -> None:
        self._app = app
        self._service = service
        self._host_check = host_check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        with ExitStack() as counted:
            try:
                self._host_check.check(connection.headers)
                caller = scope["vmpool.caller"] = await self._identify(connection)
                counted.enter_context(connection_of(scope).serving(caller))
            except AtCapacity as error:
                await PlainTextResponse(f"{error}\n", 429, {"Retry-After": "1"})(scope, receive, send)
            except Refusal as refusal:
                metrics.CALL_FAILURES.labels("NotAllowed", f"http_{refusal.status}").inc()
                headers = (
                    {} if refusal.error is None else {"WWW-Authenticate": self._challenge(refusal.error)}
                )
                await PlainTextResponse(f"{refusal.message}\n", refusal.status, headers)(scope, receive, send)
            else:
                if scope.get("method") == "GET" and caller.token:
                    await self._stream_while_valid(caller.token, scope, receive, send)
                else:
                    await self._app(scope, receive, send)

    async def _stream_while_valid(self, token: str, scope: Scope, receive: Receive, send: Send) -> None:
        """Ends an MCP session's standing stream when its token lapses. Calls end by themselves."""
        is_open = False

        async def note(message: Message) -> None:
            nonlocal is_open
            is_open = message["type"] == "http.response.start" or message.get("more_body", False)
            await send(message)

        with suppress(NotAllowed):
            async with self._service.local.auth.while_valid(token):
                await self._app(scope, receive, note)
        if is_open:
            await send({"type": "http.response.body"})

    async def _identify(self, connection: HTTPConnection) -> Caller:
        scheme, _, token = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Refusal(401, "This needs a token, as `Authorization: Bearer TOKEN`.", "")
        try:
            caller = await self._service.identify(token.strip())
        except LacksScope as error:
            raise Refusal(403, str(error), "insufficient_scope") from None
        except NotAllowed as error:
            raise Refusal(401, str(error), "invalid_token") from None
        except HostError as error:
            raise Refusal(503, str(error)) from None
        if connection.scope["path"] != METRICS_PATH and caller.metrics_only:
            raise Refusal(403, "This token may only read /metrics.")
        return caller

    def _challenge(self, error: str | None) -> str:
        fields = {"realm": "vmpool", "error": error}
        if oauth := self._service.config.now.oauth:
            parts = urlsplit(oauth.resource)
            metadata = f"{parts.scheme}://{parts.netloc}{METADATA_PATH}{parts.path.rstrip('/')}"
            fields |= {"resource_metadata": metadata, "scope": " ".join(oauth.advertised_scopes)}
        return "Bearer " + ", ".join(f'{name}="{value}"' for name, value in fields.items() if value)


def _matches(text: str, pattern: str) -> bool:
    """Tells whether a host or an origin fits a pattern. A pattern that ends in `:*` takes any port."""
    name, _, port = text.rpartition(":")
    return text == pattern or (port.isdigit() and f"{name}:*" == pattern)
