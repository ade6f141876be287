"""Defines what work sees of its owner, which is an operation of the host's or a background job."""

import errno
import os
import time
from collections.abc import Callable
from typing import Any

from guest_agent.loop import Timer, loop, report_bug

Result = dict[str, Any]


class Refusal(Exception):
    """Says that the request cannot be carried out as it is."""

    cause = ""


class Missing(Refusal):
    """Says that the request names something that does not exist."""

    cause = "missing"


class NoSuchUser(Refusal):
    """Says that the request names an account that does not exist."""

    cause = "user"


def _nothing() -> None:
    pass


def describe_failure(error: Exception) -> Result:
    """Turns an exception into a result. One that was not expected is also reported as a bug."""
    if isinstance(error, Refusal):
        return {"failure": "refused", "message": str(error)[:2000], "cause": error.cause}
    if isinstance(error, OSError):
        number = error.errno or errno.EIO
        return {"failure": "os", "errno": number, "message": error.strerror or os.strerror(number)}
    report_bug()
    return {"failure": "bug", "message": repr(error)[:2000]}


def usage_since(began: float, cpu_s: float, peak_bytes: int) -> Result:
    """Returns the `usage` of work that ends now."""
    return {"wall_s": time.monotonic() - began, "cpu_s": float(cpu_s), "peak_bytes": peak_bytes}


class Task:
    """Links a piece of work to its owner.

    The work sets the `on_` hooks, emits its output, and ends by calling `finish` once.
    """

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.name = name
        self.arguments = arguments
        self.source = b""
        """The code or script."""
        self.result: Result | None = None
        self.stop_reason: str | None = None
        """`timeout` or `cancelled`, once the work has been told to stop."""
        self.on_stop: Callable[[], None] = self._give_up
        self.on_drain: Callable[[], None] = _nothing
        self.on_input: Callable[[], None] = _nothing
        self._timer: Timer | None = None
        self.restart_clock()

    @property
    def full(self) -> bool:
        """Tells whether the work should hold its output back until `on_drain`."""
        raise NotImplementedError

    def emit(self, stream: str, data: bytes | int) -> None:
        """Adds output, or the count of bytes that were left out."""
        raise NotImplementedError

    def restart_clock(self) -> None:
        """Starts the time-out anew."""
        if self._timer:
            self._timer.cancel()
        if timeout_s := self.arguments.get("timeout_s"):
            self._timer = loop.call_later(timeout_s, lambda: self.stop("timeout"))

    def stop(self, reason: str) -> None:
        """Tells the work to stop, unless it has finished or has been told already."""
        if self.result is None and self.stop_reason is None:
            self.stop_reason = reason
            self.on_stop()

    def finish(self, result: Result) -> None:
        """Records the result. Only the first call counts."""
        if self.result is None:
            self.result = result
            if self._timer:
                self._timer.cancel()
            self.on_stop = self.on_drain = self.on_input = _nothing
            self._finished()

    def _finished(self) -> None:
        raise NotImplementedError

    def _give_up(self) -> None:
        self.finish({"failure": self.stop_reason})
