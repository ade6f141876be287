"""Defines the tools that manage sandboxes. Each tool's docstring is what the model reads."""

from typing import Annotated

from mcp.types import CallToolResult
from pydantic import Field

from vmpool.client.call import raw
from vmpool.fronts.mcp import render
from vmpool.fronts.mcp.backend import Backend, lasting_sandbox
from vmpool.limits import MAX_FORKS
from vmpool.policy.rules import in_words


class SandboxTools:
    """Holds the tools that make, list and end sandboxes, and open their ports."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def port_url(
        self, port: Annotated[int, Field(ge=1, le=65535)], sandbox_id: str | None = None
    ) -> CallToolResult:
        """Get a private URL at which the user can open a web server that runs in the sandbox.
        Example: {"port": 8000}"""
        async with lasting_sandbox(self._backend, sandbox_id) as box:
            return render.text_result(await self._backend.send(raw("url", sandbox=box.id, port=port)))

    async def create_sandbox(self, pool: str | None = None) -> CallToolResult:
        """Create a sandbox that keeps variables and files between calls, until it is killed.
        Example: {}"""
        info = await self._backend.send(raw("create", pool=pool))
        return render.text_result(
            f"sandbox_id={info['id']} (runtime {info['runtime']}). "
            f"It {'is paused' if info['pauses'] else 'expires'} after {info['idle_timeout_s']:g} s "
            f"without a call, and may reach {in_words(info['allow'])}."
        )

    async def fork_sandbox(
        self, sandbox_id: str, count: Annotated[int, Field(ge=1, le=MAX_FORKS)] = 1
    ) -> CallToolResult:
        """Copy a sandbox with its variables, files and processes, to try several things from one state.
        Example: {"sandbox_id": "<sandbox_id>"}"""
        children = await self._backend.send(raw("fork", sandbox=sandbox_id, count=count))
        listing = "\n".join(f"sandbox_id={child['id']}" for child in children)
        return render.text_result(listing, *(f"[{note}]" for note in children[0].get("notes", ())))

    async def list_sandboxes(self) -> CallToolResult:
        """List your sandboxes.
        Example: {}"""
        found = await self._backend.list_sandboxes()
        lines = [f"sandbox_id={info['id']} pool={info['pool']} runtime={info['runtime']}" for info in found]
        return render.text_result("\n".join(lines) or "(none)")

    async def kill_sandbox(self, sandbox_id: str) -> CallToolResult:
        """Destroy a sandbox with its files.
        Example: {"sandbox_id": "<sandbox_id>"}"""
        await self._backend.send(raw("kill", sandbox=sandbox_id))
        return render.text_result("Killed.")
