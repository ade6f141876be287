"""Defines what the tools need from the transport that they are served on."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeVar

from vmpool.client.call import Call

T = TypeVar("T")


class Backend(Protocol):
    """Makes the tools' calls, as the MCP client's caller."""

    default_sandbox: str
    """Tells the model what happens without a `sandbox_id`."""

    @property
    def may_list(self) -> bool: ...

    async def list_sandboxes(self) -> list[dict[str, Any]]:
        """Describes the sandboxes that the model may be shown."""

    async def send(self, call: Call[T]) -> T: ...

    def sandbox(self, sandbox_id: str | None) -> AbstractAsyncContextManager[str | None]:
        """Gives the sandbox that a call is for. None means that the caller has none of its own."""
