"""Serves MCP over stdio, as a client of the daemon with one sandbox of its own."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from vmpool.client.awaitable import AsyncTransport
from vmpool.client.call import raw
from vmpool.errors import AtCapacity, DaemonUnavailable, SandboxGone, VmpoolError
from vmpool.fronts.mcp.server import ToolServer

if sys.platform == "linux":
    from uvloop import run
else:
    from asyncio import run

_RETIE_S = 5


class _StdioBackend:
    """Calls the daemon, and creates the default sandbox when it is first needed."""

    default_sandbox = "Without sandbox_id, calls share your own sandbox, which keeps variables and files."
    may_list = True

    def __init__(self, transport: AsyncTransport, pool: str | None) -> None:
        self.send = transport.send
        self._pool = pool
        self._own: str | None = None
        self._creating = asyncio.Lock()
        self._tie: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def sandbox(self, sandbox_id: str | None) -> AsyncIterator[str]:
        if sandbox_id is not None:
            yield sandbox_id
            return
        async with self._creating:
            # Tied to a connection, so that it ends however this process does.
            if not (own := self._own):
                own = self._own = (await self.send(raw("create", pool=self._pool, tied=True)))["id"]
                if self._tie:
                    self._tie.cancel()
                self._tie = asyncio.create_task(self._stay_tied(own))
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

    async def _stay_tied(self, sandbox_id: str) -> None:
        """Keeps the sandbox tied to this process across restarts of the daemon, which end the first tie."""
        while True:
            try:
                await self.send(raw("tie", sandbox=sandbox_id))
            except (AtCapacity, DaemonUnavailable):
                await asyncio.sleep(_RETIE_S)
            except VmpoolError:
                return


def serve_stdio(transport: AsyncTransport, pool: str | None) -> None:
    """Serves MCP on stdin and stdout until the client leaves."""
    run(ToolServer(_StdioBackend(transport, pool)).run_stdio_async())
