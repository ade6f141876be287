"""Serves MCP over stdio, as a client of the daemon with one sandbox of its own."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from vmpool.client.awaitable import AsyncTransport
from vmpool.client.call import Call, raw
from vmpool.client.calls import SandboxAddress
from vmpool.errors import AtCapacity, DaemonUnavailable, SandboxGone, VmpoolError
from vmpool.fronts.mcp.backend import OWN_SANDBOX, Declined
from vmpool.fronts.mcp.output_directory import OutputDirectory
from vmpool.fronts.mcp.server import ToolServer
from vmpool.fronts.mcp.waiting import current_call
from vmpool.fronts.mcp.workspace import Workspace
from vmpool.text import printable

if sys.platform == "linux":
    from uvloop import run
else:
    from asyncio import run

T = TypeVar("T")

_RETIE_S = 1
_LEAVE_S = 5
_NEW_SANDBOX = (
    "This is a new sandbox, which ends with this connection. To keep one across connections, call "
    "create_sandbox and pass its sandbox_id."
)


@dataclass(frozen=True)
class StdioOptions:
    """Holds the options of `vmpool mcp`."""

    pool: str | None = None
    sandbox: str | None = None
    workspace: Path | None = None
    output: Path | None = None
    wait_s: float | None = None


class _StdioBackend:
    """Calls the daemon, and creates the default sandbox when it is first needed."""

    client = "stdio"

    def __init__(self, transport: AsyncTransport, options: StdioOptions) -> None:
        self._transport = transport
        self._pool = options.pool
        self._given = options.sandbox
        self._workspace = Workspace(options.workspace) if options.workspace else None
        self._output = OutputDirectory(options.output.absolute()) if options.output else None
        self._own: str | None = None
        self._made = [self._given] if self._given else []
        self._creating: asyncio.Task[str] | None = None
        self._news: list[str] = []
        self._tie: asyncio.Task[None] | None = None

    @property
    def default_sandbox(self) -> str:
        return f"{OWN_SANDBOX} It starts in a copy of the user's folder." if self._workspace else OWN_SANDBOX

    @property
    def hidden_tools(self) -> set[str]:
        return set()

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

    async def export(self, box: SandboxAddress, path: str) -> str:
        if not self._output:
            raise Declined("Nothing was exported. The user must first add `--output DIR` to `vmpool mcp`.")
        return f"The user has it at {printable(str(await self._output.receive(self.send, box, path)))}"

    async def announce(self) -> None:
        """Tells the daemon that a model is coming. Whatever is wrong, the model's first call will say."""
        with suppress(VmpoolError):
            if not self._given:
                await self.send(raw("preload", pool=self._pool))

    async def leave(self) -> None:
        """Ends the default sandbox. If this process ends without a word, the daemon pauses that instead."""
        if self._creating:
            self._creating.cancel()
        if self._own:
            with suppress(VmpoolError, TimeoutError):
                async with asyncio.timeout(_LEAVE_S):
                    await self.send(raw("kill", sandbox=self._own, spare_paused=True))

    @asynccontextmanager
    async def sandbox(self, sandbox_id: str | None) -> AsyncIterator[str]:
        if named := sandbox_id or self._given:
            yield named
            return
        own = await self._own_sandbox()
        current_call.get().notes += self._news
        self._news = []
        try:
            yield own
        except SandboxGone as error:
            if error.reason == "paused":
                raise
            if self._own == own:
                self._own = self._creating = None
            cause = (
                "Your sandbox is gone, with its variables and files."
                if error.reason == "not_found"
                else error
            )
            if error.reason == "node_lost":
                cause = f"{cause} If the node comes back, reach it with sandbox_id={own}."
            raise SandboxGone(f"{cause} Your next call gets a new, empty one.", error.reason) from None

    async def _own_sandbox(self) -> str:
        """Waits for the default sandbox. Copying a workspace may take longer than the client waits."""
        creating = self._creating = self._creating or asyncio.create_task(self._create())
        if not creating.done():
            await asyncio.wait([creating], timeout=current_call.get().wait_s() if self._workspace else None)
        if not creating.done():
            raise Declined(
                "Nothing was done yet: the user's folder is still being copied. Make this call again."
            )
        if creating.exception() and self._creating is creating:
            self._creating = None
        return creating.result()

    async def _create(self) -> str:
        sandbox = await self.send(raw("create", pool=self._pool))
        own: str = sandbox["id"]
        self._own, self._news = own, [_NEW_SANDBOX]
        if self._tie:
            self._tie.cancel()
        self._tie = asyncio.create_task(self._stay_tied(own))
        if self._workspace:
            try:
                self._news.append(await self._workspace.copy_into(self._transport, sandbox))
            except VmpoolError:
                self._own = None
                await self.send(raw("kill", sandbox=own))
                raise
        return own

    async def _stay_tied(self, sandbox_id: str) -> None:
        """Keeps the sandbox from being idle while this process lives, also after a connection has broken."""
        while True:
            try:
                await self.send(raw("tie", sandbox=sandbox_id))
            except (AtCapacity, DaemonUnavailable):
                await asyncio.sleep(_RETIE_S)
            except VmpoolError:
                return


def serve_stdio(transport: AsyncTransport, options: StdioOptions) -> None:
    """Serves MCP on stdin and stdout until the client leaves."""

    async def serve() -> None:
        backend = _StdioBackend(transport, options)
        announcing = asyncio.create_task(backend.announce())
        try:
            await ToolServer(backend, options.wait_s).run_stdio_async()
        except* BrokenPipeError:
            # The client left before an answer. Python would try once more to flush that at its exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        announcing.cancel()
        await backend.leave()

    run(serve())
