"""Carries one call across broken connections. It does no I/O, so both clients share it."""

import os
import sys
import time
from typing import Any

from vmpool.client.call import Call
from vmpool.errors import AtCapacity, DaemonUnavailable, VmpoolError, call_lost
from vmpool.rpc import wire

_MAX_BREAKS = 10
_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 0.25


class Interrupted(Exception):
    """The connection ended before the reply. With a message, the daemon turned this try away instead."""


class RetryState:
    """Tracks the tries of one call, and decides whether to make another.

    Every try carries the same call id, by which the daemon and the sandbox tell a retry from a new call.
    """

    def __init__(self, call: Call[Any], token: str | None, patience_s: float) -> None:
        self._call = call
        self._token = token
        self._patience_s = patience_s
        self._about: dict[str, Any] = {"call": os.urandom(12).hex(), **_trace_context()}
        self._began = time.monotonic()
        self._may_have_run = False
        self._delivered = 0
        self._breaks = 0
        self._give_up_at: float | None = None
        self._pause_s = _FIRST_PAUSE_S

    def request(self) -> bytes:
        """Encodes the next try. A retry says how much output has been delivered already."""
        about = self._about
        if self._may_have_run:
            about = {**about, "sent_ago_s": time.monotonic() - self._began, "delivered": self._delivered}
        return self._call.request(self._token, about)

    def event(self, message: list[Any]) -> tuple[str, Any]:
        """Returns an event's stream and data, and notes how far the output has come."""
        _, stream, data, self._delivered = message
        return stream, data

    def check(self, reply: list[Any]) -> None:
        """Raises `Interrupted` if the reply is a refusal that a later try may get past."""
        if reply[2:] and reply[2] != self._about["call"]:
            raise call_lost("The connection gave the reply to another call")
        if reply[0] == wire.ERROR and reply[1][0] == AtCapacity.__name__:
            _, message, details = reply[1]
            # After a break, the error would wrongly say that nothing ran.
            if details.get("reason") == "restarting" or self._may_have_run:
                raise Interrupted(message)

    def pause_after(self, problem: Interrupted | VmpoolError, daemon_may_return: bool) -> float:
        """Gives the seconds to wait before the next try, or raises."""
        now = time.monotonic()
        if isinstance(problem, Interrupted) and not problem.args:
            self._may_have_run = True
            self._breaks += 1
            self._give_up_at = None
            self._pause_s = _FIRST_PAUSE_S
        if self._give_up_at is None:
            self._give_up_at = now + self._patience_s
        is_temporary = isinstance(problem, Interrupted | DaemonUnavailable) and daemon_may_return
        has_tries_left = now < self._give_up_at and self._breaks <= _MAX_BREAKS
        if is_temporary and has_tries_left and self._call.rewind():
            self._pause_s = min(1.5 * self._pause_s, _LONGEST_PAUSE_S)
            return self._pause_s
        if self._may_have_run:
            raise call_lost(f"The connection to the daemon broke. {problem}".rstrip(". ")) from None
        if isinstance(problem, Interrupted):
            raise DaemonUnavailable(*problem.args) from None
        raise problem from None


def _trace_context() -> dict[str, str]:
    """Joins the caller's trace, if its program uses OpenTelemetry."""
    carrier: dict[str, str] = {}
    if propagate := sys.modules.get("opentelemetry.propagate"):
        propagate.inject(carrier)
    return {"trace": carrier["traceparent"]} if "traceparent" in carrier else {}
