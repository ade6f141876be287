"""Defines what a front passes to the service along with a request."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from vmpool.agent.call_id import CallId
from vmpool.service.buffers import Charge
from vmpool.service.caller import Caller

Emit = Callable[[str, Any], Awaitable[None] | None]
"""Sends the caller one event. It gives something to await while the caller is behind."""


def _next_turn(work: Callable[[], object]) -> None:
    asyncio.get_running_loop().call_soon(work)


@dataclass
class Context:
    """Holds one call's own data: who makes it, and the way back to them."""

    caller: Caller
    emit: Emit
    call_id: CallId
    front: str
    upload: AsyncIterable[bytes] | None = None
    on_leaving: list[Callable[[], object]] = field(default_factory=list)
    """What to do when the caller's connection ends."""
    method: str = ""
    """Its name, which `Api.call` fills in."""
    for_a_model: bool = False
    """Whether a model made the call, through MCP."""
    is_counted: bool = False
    """Whether an earlier call for the same request has counted towards the tenant's rate."""
    via: str | None = None
    """The node that passed the call on, which watches over the caller's token and rate."""
    is_local: bool = True
    """Whether the caller is on this host, and so can reach its loopback."""
    request_bytes: int = 0
    charge: Charge = field(default_factory=Charge)
    """Counts what the call holds. `Api.call` fills it in."""
    takes_long_text: bool = False
    """Whether the front can send a result that has a `LongText` in it."""
    trace: str | None = None
    """The caller's W3C traceparent."""
    after_reply: Callable[[Callable[[], object]], None] = field(default=_next_turn)
    """Takes work that must not hold the reply up. It is done before the caller can make another call."""
