"""What a front gives the service along with a request."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from vmpool import deadlines
from vmpool.agent.link import OnOutput
from vmpool.agent.call_id import CallId
from vmpool.errors import BadRequest
from vmpool.service.caller import Caller
from vmpool.service.lifecycle.sandbox import R, Sandbox
from vmpool.service.service import Service

Emit = Callable[[str, Any], Awaitable[None] | None]
"""Sends the caller one event. It gives something to await while the caller is behind."""


def _next_turn(work: Callable[[], object]) -> None:
    asyncio.get_running_loop().call_soon(work)


@dataclass
class Context:
    service: Service
    caller: Caller
    emit: Emit
    call_id: CallId
    front: str
    upload: AsyncIterable[bytes] | None = None
    on_leaving: list[Callable[[], object]] = field(default_factory=list)
    """What to do when the caller's connection ends."""
    is_counted: bool = False
    """Whether an earlier call for the same request has counted towards the tenant's rate."""
    via: str | None = None
    """The node that passed the call on, which watches over the caller's token and rate."""
    trace: str | None = None
    """The caller's W3C traceparent."""
    after_reply: Callable[[Callable[[], object]], None] = field(default=_next_turn)
    """Takes work that must not hold the reply up. It is done before the caller can make another call."""

    def tie(self, sandbox_id: str) -> None:
        kill = self.service.pausing.kill_soon
        self.on_leaving.append(lambda: kill(sandbox_id, "the client that it belonged to left"))

    async def sandbox(self, sandbox_id: str) -> Sandbox:
        """Resumes it, if it is paused."""
        return await self.service.pausing.awake(self.caller, sandbox_id)

    async def call(
        self,
        sandbox: Sandbox | str,
        reply_type: type[R],
        kind: str,
        arguments: dict[str, Any],
        data: bytes = b"",
        more_data: AsyncIterable[bytes] | None = None,
        on_output: OnOutput | None = None,
    ) -> R:
        """Makes the request's one call to an agent, under its call_id."""
        if isinstance(sandbox, str):
            sandbox = await self.sandbox(sandbox)
        return await sandbox.call(reply_type, kind, arguments, data, more_data, on_output, self.call_id)

    def timeout_s(self, wanted: float | None = None) -> float:
        limits = self.service.limits
        if wanted and wanted > limits.max_timeout_s:
            raise BadRequest(f"timeout_s may be at most {limits.max_timeout_s:g} (limits.max_timeout_s).")
        return wanted or limits.timeout_s

    def brief(self) -> dict[str, Any]:
        """The time-out of a call that runs no user code."""
        return {"timeout_s": deadlines.RUNTIME_CALL_S}
