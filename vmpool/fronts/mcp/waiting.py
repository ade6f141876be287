"""Fits each call into the time for which its client waits. MCP has no way to ask for that."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from vmpool.deadlines import SCALE

_USUAL_WAIT_S = 45 * SCALE
"""Below the minute after which several clients give up."""
_SHORT_WAIT_S = 4 * SCALE
"""Below the 5 s after which the OpenAI Agents SDK gives up."""
_MARGIN_S = 1 * SCALE
_UNNAMED = "mcp"
"""The name that the Python SDK sends for a program that gives none."""
_MAX_CANCELS = 100


@dataclass
class ToolCall:
    """Holds what the server and a tool share about the call that is under way."""

    limit_s: float | None
    """How long its client waits, if that is known."""
    began: float = field(default_factory=time.monotonic)
    last_line: str = ""
    """Of the work's output, for progress reports."""
    notes: list[str] = field(default_factory=list)
    """Remarks that the server adds to the result, whatever the tool."""

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.began

    @property
    def usual_wait_s(self) -> float:
        return self.limit_s or _USUAL_WAIT_S

    def wait_s(self, wanted_s: float | None = None) -> float:
        """Returns how much longer to wait. A model may ask for more than is usual, but not than is known."""
        wanted_s = self.usual_wait_s if wanted_s is None else wanted_s
        return max(0, min(wanted_s, self.limit_s or wanted_s) - self.elapsed_s)


current_call = ContextVar[ToolCall]("current_call")


@dataclass
class ClientHabits:
    """Remembers what one client has shown of its time-out."""

    serves_a_model: bool
    """Whether it began by listing the tools. A script just calls them, and could not deal with a job."""
    limit_s: float | None = None
    _cancels: dict[str | None, str] = field(default_factory=dict)

    def new_call(self, client_name: str | None, wants_progress: bool) -> ToolCall:
        """Begins a call."""
        # The OpenAI Agents SDK looks like this, and says nothing else about itself.
        is_impatient = self.serves_a_model and client_name == _UNNAMED and not wants_progress
        return ToolCall(self.limit_s or (_SHORT_WAIT_S if is_impatient else None))

    def learn_from(self, cancelled: ToolCall) -> None:
        """Takes a cancellation for a time-out. If it was a user's, later work just becomes a job sooner."""
        if cancelled.elapsed_s > _SHORT_WAIT_S + _MARGIN_S / 2:
            self.limit_s = min(cancelled.elapsed_s - _MARGIN_S, cancelled.usual_wait_s)

    def note_cancel(self, sandbox_id: str | None, tool: str, call: ToolCall) -> None:
        """Keeps word of a cancelled call for the sandbox's next result, since its own has no reader."""
        if len(self._cancels) < _MAX_CANCELS:
            self._cancels[sandbox_id] = (
                f"Your client cancelled an earlier {tool} after {call.elapsed_s:.0f} s, so that work was "
                "stopped halfway. If you still need it, run it again."
            )

    def take_cancel(self, sandbox_id: str | None) -> list[str]:
        """Returns that word, once."""
        return [self._cancels.pop(sandbox_id)] if sandbox_id in self._cancels else []
