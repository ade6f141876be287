"""MCP over stdio: a client of the daemon, with one sandbox of its own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvloop

from vmpool.client.awaitable import AsyncTransport
from vmpool.client.call import raw
from vmpool.errors import SandboxGone
from vmpool.fronts.mcp.server import ToolServer


class _StdioBackend:
    default_sandbox = "Without sandbox_id, calls share your own sandbox, which keeps variables and files."
    may_list = True

    def __init__(self, transport: AsyncTransport, pool: str | None) -> None:
        self.send = transport.send
        self._pool = pool
        self._own: str | None = None
        self._creating = asyncio.Lock()

    @asynccontextmanager
    async def sandbox(self, sandbox_id: str | None) -> AsyncIterator[str]:
        if sandbox_id is not None:
            yield sandbox_id
            return
        async with self._creating:
            # Tied to a connection, so that it ends however this process does.
            own = self._own = self._own or (await self.send(raw("create", pool=self._pool, tied=True)))["id"]
        try:
            yield own
        except SandboxGone as error:
            if self._own == own:
                self._own = None
            cause = (
                "Your sandbox is gone, with its variables and files."
                if error.reason == "not_found"
                else error
            )
            raise SandboxGone(f"{cause} Your next call gets a new, empty one.", error.reason) from None


def serve_stdio(transport: AsyncTransport, pool: str | None) -> None:
    uvloop.run(ToolServer(_StdioBackend(transport, pool)).run_stdio_async())
