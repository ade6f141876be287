"""Serves MCP over stdio, as a client of the daemon with one sandbox of its own."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar, cast

from vmpool.client.awaitable import AsyncTransport
from vmpool.client.call import Call, raw
from vmpool.errors import AtCapacity, DaemonUnavailable, SandboxGone, VmpoolError
from vmpool.fronts.mcp.server import ToolServer

if sys.platform == "linux":
    from uvloop import run
else:
    from asyncio import run

T = TypeVar("T")

_RETIE_S = 1
_LEAVE_S = 5


class _StdioBackend:
    """Calls the daemon, and creates the default sandbox when it is first needed."""

    default_sandbox = "Without sandbox_id, calls share your own sandbox, which keeps variables and files."
    may_list = True

    def __init__(self, transport: AsyncTransport, pool: str | None) -> None:
        self._transport = transport
        self._pool = pool
        self._own: str | None = None
        self._made: list[str] = []
        self._creating = asyncio.Lock()
        self._tie: asyncio.Task[None] | None = None

    async def send(self, call: Call[T]) -> T:
        call.for_a_model = True
        result: Any = await self._transport.send(call)
        if call.method in ("create", "fork"):
            self._made += [made["id"] for made in (result if call.method == "fork" else [result])]
        return cast(T, result)

    async def list_sandboxes(self) -> list[dict[str, Any]]:
        """Describes those that this session made. The tenant's others may be another conversation's."""
        found = []
        for sandbox_id in list(self._made):
            with suppress(SandboxGone):
                found.append(await self.send(raw("get", sandbox=sandbox_id)))
        return found

    async def announce(self) -> None:
        """Tells the daemon that a model is coming. Whatever is wrong, the model's first call will say."""
        with suppress(VmpoolError):
            await self.send(raw("preload", pool=self._pool))

    async def leave(self) -> None:
        """Ends the default sandbox. If this process ends without a word, the daemon pauses that instead."""
        if self._own:
            with suppress(VmpoolError, TimeoutError):
                async with asyncio.timeout(_LEAVE_S):
                    await self.send(raw("kill", sandbox=self._own, spare_paused=True))

    @asynccontextmanager
    async def sandbox(self, sandbox_id: str | None) -> AsyncIterator[str]:
        if sandbox_id is not None:
            yield sandbox_id
            return
        async with self._creating:
            if not (own := self._own):
                own = self._own = (await self.send(raw("create", pool=self._pool)))["id"]
                if self._tie:
                    self._tie.cancel()
                self._tie = asyncio.create_task(self._stay_tied(own))
        try:
            yield own
        except SandboxGone as error:
            if error.reason == "paused":
                raise
            if self._own == own:
                self._own = None
            cause = (
                "Your sandbox is gone, with its variables and files."
                if error.reason == "not_found"
                else error
            )
            if error.reason == "node_lost":
                cause = f"{cause} If the node comes back, reach it with sandbox_id={own}."
            raise SandboxGone(f"{cause} Your next call gets a new, empty one.", error.reason) from None

    async def _stay_tied(self, sandbox_id: str) -> None:
        """Keeps the sandbox from being idle while this process lives, also after a connection has broken."""
        while True:
            try:
                await self.send(raw("tie", sandbox=sandbox_id))
            except (AtCapacity, DaemonUnavailable):
                await asyncio.sleep(_RETIE_S)
            except VmpoolError:
                return


def serve_stdio(transport: AsyncTransport, pool: str | None) -> None:
    """Serves MCP on stdin and stdout until the client leaves."""

    async def serve() -> None:
        backend = _StdioBackend(transport, pool)
        announcing = asyncio.create_task(backend.announce())
        try:
            await ToolServer(backend).run_stdio_async()
        except* BrokenPipeError:
            # The client left before an answer. Python would try once more to flush that at its exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        announcing.cancel()
        await backend.leave()

    run(serve())
