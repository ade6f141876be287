"""Defines what the tools need from the transport that they are served on."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol, TypeVar

from vmpool.client.call import Call
from vmpool.client.calls import SandboxAddress
from vmpool.errors import BadRequest

T = TypeVar("T")

OWN_SANDBOX = "Without sandbox_id, calls share your own sandbox, which keeps variables and files."


class Declined(BadRequest):
    """Says why a sound call did nothing. The model gets it as an ordinary result."""


class Backend(Protocol):
    """Makes the tools' calls, as the MCP client's caller. Its properties are those of the current request."""

    @property
    def client(self) -> str:
        """Tells one client from another."""

    @property
    def default_sandbox(self) -> str | None:
        """Tells the model which sandbox it gets without a `sandbox_id`. None means a fresh one each time."""

    @property
    def hidden_tools(self) -> set[str]:
        """Names the tools that the caller could not use."""

    async def list_sandboxes(self) -> list[dict[str, Any]]:
        """Describes the sandboxes that the model may be shown."""

    async def send(self, call: Call[T]) -> T: ...

    def sandbox(self, sandbox_id: str | None) -> AbstractAsyncContextManager[str | None]:
        """Gives the sandbox that a call is for. None means that the caller has none of its own."""

    async def export(self, box: SandboxAddress, path: str) -> str:
        """Hands a file to the user, and says where the user finds it."""


@asynccontextmanager
async def lasting_sandbox(backend: Backend, sandbox_id: str | None) -> AsyncIterator[SandboxAddress]:
    """Gives the sandbox for a call that makes no sense in a fresh one."""
    async with backend.sandbox(sandbox_id) as found:
        if found is None:
            raise BadRequest("This needs a sandbox that lasts. Call create_sandbox, and pass its sandbox_id.")
        yield SandboxAddress(found)
