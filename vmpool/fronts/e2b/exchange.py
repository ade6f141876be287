"""Wraps one HTTP request: its body, the calls made for it, and its answer."""

import asyncio
import json
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from pydantic import BaseModel, ValidationError
from starlette.types import Receive, Scope, Send

from vmpool.agent.call_id import CallId
from vmpool.fronts.bodies import read_json
from vmpool.fronts.e2b.failures import Failure
from vmpool.fronts.http_connection import connection_of
from vmpool.rpc import requests
from vmpool.service.api.context import Context, Emit
from vmpool.service.api.dispatch import Api
from vmpool.service.caller import Caller

M = TypeVar("M", bound=BaseModel)


class ClientLeft(Exception):
    """Says that the client hung up before it had its answer."""


def as_json(value: object) -> bytes:
    """Encodes JSON in ASCII, since the SDKs take some other characters for the ends of lines."""
    return json.dumps(value, separators=(",", ":")).encode()


def parse(model: type[M], text: bytes) -> M:
    """Validates a JSON body, or raises `BadRequest`. An empty one counts as `{}`."""
    try:
        return model.model_validate_json(text or b"{}")
    except ValidationError as error:
        raise requests.explained(error) from None


def _ignore(_stream: str, _data: Any) -> None:
    pass


class Exchange:
    """Reads one request, makes calls as its caller, and writes its answer."""

    caller: Caller

    def __init__(self, api: Api, scope: Scope, receive: Receive, send: Send) -> None:
        self.service = api.service
        self._api = api
        self.scope = scope
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        self.reply_headers: dict[str, str] = {}
        self.has_begun = False
        self._receive = receive
        self._send = send
        self._calls = self._request_bytes = 0
        self._counted = ExitStack()
        self._cancel_scope = asyncio.timeout(None)
        self._watcher: asyncio.Task[None] | None = None

    @cached_property
    def query(self) -> dict[str, str]:
        """Gives the query's parameters. A name that is repeated gets its values with commas between."""
        found: dict[str, str] = {}
        for name, value in parse_qsl(self.scope["query_string"].decode("latin-1")):
            found[name] = f"{found[name]},{value}" if name in found else value
        return found

    def admit(self, caller: Caller) -> None:
        """Takes note of who is calling, and counts the request for their tenant, or raises AtCapacity."""
        self._counted.enter_context(connection_of(self.scope).serving(caller))
        self.caller = caller

    async def while_client_stays(self, work: Coroutine[Any, Any, None]) -> None:
        """Cancels the work if the client hangs up, which shows once the body has been read."""
        try:
            async with self._cancel_scope:
                await work
        except TimeoutError:
            if not self._cancel_scope.expired():
                raise
            raise ClientLeft from None
        finally:
            self._counted.close()
            self._stop_watching()

    async def blocks(self) -> AsyncIterator[bytes]:
        """Yields the body as it arrives, and after that watches for a hang-up."""
        while (message := await self._receive())["type"] == "http.request":
            is_last = not message.get("more_body")
            if is_last:
                self._watcher = asyncio.create_task(self._watch())
            if message["body"]:
                yield message["body"]
            if is_last:
                return
        raise ClientLeft

    async def body(self) -> bytes:
        """Reads the whole body, within the limits for JSON."""
        length, buffers = self.number("content-length"), self.service.local.buffers
        body = await read_json(self.blocks(), length, buffers, self.caller.tenant)
        self._request_bytes = len(body)
        return body

    def number(self, header: str) -> int | None:
        """Returns a header as a whole number, or None if it is absent."""
        if (text := self.headers.get(header)) is None:
            return None
        if not (text.isascii() and text.isdigit() and len(text) <= 18):
            raise Failure(400, f"The header {header} must be a whole number.")
        return int(text)

    async def call(
        self,
        method: str,
        parameters: Mapping[str, Any],
        emit: Emit = _ignore,
        upload: AsyncIterable[bytes] | None = None,
        call_id: CallId | None = None,
    ) -> Any:
        """Calls a method of the service. Parameters that are None are left out."""
        context = Context(self.caller, emit, call_id or CallId.new(), "e2b", upload)
        context.is_counted = self._calls > 0
        context.request_bytes = self._request_bytes
        self._calls += 1
        given = {name: value for name, value in parameters.items() if value is not None}
        context.trace = self.headers.get("traceparent", "")[:128]
        return await self._api.call(context, method, given)

    async def call_inside(self, method: str, parameters: Mapping[str, Any], **more: Any) -> Any:
        """Calls a method on the sandbox that the caller's key is for."""
        return await self.call(method, {"sandbox": self.caller.sandbox, **parameters}, **more)

    async def reply(self, status: int, value: object = None) -> None:
        """Sends a whole answer in JSON, or an empty one for 204."""
        body = b"" if status == 204 else as_json(value)
        if body:
            self.reply_headers |= {"content-type": "application/json", "content-length": str(len(body))}
        await self.begin(status)
        await self.end(body)

    async def refuse(self, failure: Failure, code: int | str | None = None) -> None:
        """Sends a failure as the answer."""
        self.reply_headers |= failure.headers
        await self.reply(failure.status, {"code": code or failure.status, "message": failure.message})

    async def begin(self, status: int = 200, headers: list[tuple[bytes, bytes]] | None = None) -> None:
        """Sends the status and the headers."""
        self.has_begun = True
        if headers is None:
            headers = [(name.encode(), value.encode()) for name, value in self.reply_headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes) -> None:
        """Sends a part of the answer, and waits while the client is behind."""
        if not self.has_begun:
            await self.begin()
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes = b"") -> None:
        """Sends the last part of the answer."""
        if not self.has_begun:
            await self.begin()
        self._stop_watching()
        await self._send({"type": "http.response.body", "body": data})

    @contextmanager
    def kept_alive(self, every_s: float, keep_alive: bytes) -> Iterator[None]:
        """Writes `keep_alive` at intervals during the block, once the answer has begun."""

        async def heartbeat() -> None:
            while True:
                await asyncio.sleep(every_s)
                if self.has_begun:
                    await self.write(keep_alive)

        task = asyncio.create_task(heartbeat())
        try:
            yield
        finally:
            task.cancel()

    async def _watch(self) -> None:
        await self._receive()
        self._cancel_scope.reschedule(0)

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
