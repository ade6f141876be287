"""Holds a request to MCP over HTTP to its tenant's limits, before the SDK reads it."""

from contextlib import suppress

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vmpool import limits
from vmpool.errors import AtCapacity, BadRequest
from vmpool.fronts.bodies import TooLarge, read_json
from vmpool.fronts.gate import caller_of
from vmpool.service.state import LocalState

_SESSION = "mcp-session-id"
_INVALID_REQUEST = -32600


class Intake:
    """Wraps the SDK's app. It bounds the rate and the shape of requests, and each tenant's sessions."""

    def __init__(self, app: ASGIApp, manager: StreamableHTTPSessionManager, local: LocalState) -> None:
        self._app = app
        self._local = local
        # The SDK has no other way to end a session, or to say that it has ended one.
        self._open = manager._server_instances
        self._sessions: dict[str, dict[str, None]] = {}
        """By tenant, with the one that was used last at the end."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        caller, body = caller_of(request), None

        async def replay() -> Message:
            nonlocal body
            whole, body = body, None
            return await receive() if whole is None else {"type": "http.request", "body": whole}

        async def note_session(message: Message) -> None:
            if message["type"] == "http.response.start":
                await self._note_use(caller.tenant, Headers(raw=message.get("headers", [])).get(_SESSION))
            await send(message)

        try:
            self._local.rates.check_protocol(caller)
            body = await read_json(request.stream(), _length(request), self._local.buffers, caller.tenant)
            scope["vmpool.request_bytes"] = len(body)
        except ClientDisconnect:
            return
        except (AtCapacity, BadRequest) as error:
            await _refusal(error)(scope, receive, send)
            return
        await self._app(scope, replay, note_session)

    async def _note_use(self, tenant: str, session: str | None) -> None:
        """Ends the session that was unused for longest, since few clients end their own."""
        if session not in self._open:
            return
        assert session
        own = self._sessions.setdefault(tenant, {})
        is_new = session not in own
        own.pop(session, None)
        own[session] = None
        if is_new:
            self._forget_ended()
        if len(own := self._sessions[tenant]) > limits.MAX_MCP_SESSIONS:
            del own[oldest := next(iter(own))]
            await self._open[oldest].terminate()

    def _forget_ended(self) -> None:
        for tenant, own in list(self._sessions.items()):
            if len(own) > limits.MAX_MCP_SESSIONS or next(reversed(own)) not in self._open:
                self._sessions[tenant] = {session: None for session in own if session in self._open}
                if not self._sessions[tenant]:
                    del self._sessions[tenant]


def _length(request: Request) -> int | None:
    with suppress(KeyError):
        return int(request.headers["content-length"])
    return None


def _refusal(error: AtCapacity | BadRequest) -> JSONResponse:
    answer = {"jsonrpc": "2.0", "id": None, "error": {"code": _INVALID_REQUEST, "message": str(error)}}
    if isinstance(error, AtCapacity):
        return JSONResponse(answer, 429, {"Retry-After": str(int(error.retry_after_s) + 1)})
    return JSONResponse(answer, 413 if isinstance(error, TooLarge) else 400)
