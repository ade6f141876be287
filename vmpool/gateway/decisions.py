"""Tells the daemon what was allowed and denied for one sandbox, at a rate that the daemon can bear."""

import asyncio
import time
from collections.abc import Callable

from vmpool.gateway.messages import Decision
from vmpool.host.token_bucket import TokenBucket

_PER_S, _BURST = 10, 200
_REPEAT_S = 60
_MAX_REMEMBERED = 512
_REPORT_SKIPPED_S = 0.5


class DecisionReporter:
    """A reporter passes on one sandbox's decisions, leaves out repeats, and counts those past its rate."""

    def __init__(self, sandbox_id: str, report: Callable[[Decision], None]) -> None:
        self._sandbox_id = sandbox_id
        self._report = report
        self._rate_limit = TokenBucket(_PER_S, _BURST)
        self._reported_at: dict[tuple[str, str | None], float] = {}
        self._skipped = 0

    def note(self, destination: str, reason: str | None) -> None:
        """Reports a decision, or counts it as skipped. `reason` is None if the destination was allowed."""
        key, now = (destination, reason), time.monotonic()
        if now - self._reported_at.get(key, -_REPEAT_S) < _REPEAT_S:
            return
        if not self._rate_limit.take():
            if not self._skipped:
                asyncio.get_running_loop().call_later(
                    _REPORT_SKIPPED_S, self._report_skipped, destination, reason
                )
            self._skipped += 1
            return
        if len(self._reported_at) >= _MAX_REMEMBERED:
            del self._reported_at[next(iter(self._reported_at))]
        self._reported_at[key] = now
        self._report(Decision(self._sandbox_id, destination, reason, skipped=0))

    def _report_skipped(self, destination: str, reason: str | None) -> None:
        """Reports the first decision that was past the rate, with the count of the others."""
        others, self._skipped = self._skipped - 1, 0
        self._report(Decision(self._sandbox_id, destination, reason, skipped=others))
