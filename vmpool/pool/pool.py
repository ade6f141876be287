"""Keeps clones ready, and refills as demand goes."""

import asyncio
import copy
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from vmpool import deadlines, metrics, traces
from vmpool.config import LimitsConfig, PoolConfig
from vmpool.errors import AtCapacity, HostError, VmpoolError, going_away
from vmpool.guests.burst_gate import BurstGate
from vmpool.guests.guest import Guest
from vmpool.guests.reaper import Reaper
from vmpool.host.cpu import parallel_tasks
from vmpool.host.tasks import Tasks
from vmpool.pool.queue import FairQueue

_SHRINK_EVERY_S = 15.0
_NO_ROOM_S = 0.5
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.1, 10.0
_FAILURES_BEFORE_REFUSING = 3
"""In a row. Starts that fail together count once."""


Clone = Callable[[bool, Callable[[], Awaitable[object]] | None], Awaitable[Guest]]
"""As `Restorer.clone`."""


class _Spare:
    """Stands for a start that waits halfway, so that a caller who finds no clone waits only for the rest."""

    def __init__(self) -> None:
        self.prepared = False
        self.resumed_at = 0.0
        self.wanted = asyncio.Event()

    async def pause(self) -> None:
        self.prepared = True
        await self.wanted.wait()
        self.resumed_at = time.monotonic()


@dataclass
class Pool:
    """Holds the ready clones of one source, and the callers who wait for one.

    Each claim that finds no clone raises the target by one. Quiet time lowers it again.
    """

    name: str
    config: PoolConfig
    limits: LimitsConfig
    clone: Clone
    gate: BurstGate
    reaper: Reaper
    may_grow: Callable[[], bool]
    """Tells whether the host has room for clones that nobody is waiting for."""

    def __post_init__(self) -> None:
        self._ready: deque[Guest] = deque()
        self._waiting = FairQueue[Guest](self.limits.max_waiting)
        self._target = self.config.min_ready
        self._starting = 0
        self._parallel_starts = parallel_tasks()
        self._starts = Tasks()
        self._spare: _Spare | None = None
        self._held_back: asyncio.TimerHandle | None = None
        self._start_s = 0.5
        self._failures = 0
        self._last_error: HostError | None = None
        self._backoff: asyncio.TimerHandle | None = None
        self._shrink: asyncio.TimerHandle | None = None
        self._closed: VmpoolError | None = None
        self._retired = Tasks()
        self._log = logging.LoggerAdapter(logging.getLogger(__name__), {"pool": self.name})
        self._hits, self._misses = (metrics.CLAIMS.labels(self.name, kind) for kind in ("hit", "miss"))
        self._claim_seconds = metrics.CLAIM_SECONDS.labels(self.name)

    def start(self, first: Guest | None = None) -> None:
        """Takes the clone that proved the source, if no caller has it, and begins to fill."""
        if first:
            self.offer(first)
        self._refill()

    def reconfigure(self, config: PoolConfig, limits: LimitsConfig) -> None:
        """Applies new bounds."""
        self.config, self.limits, self._waiting.limit = config, limits, limits.max_waiting
        self._set_target(max(self._target, config.min_ready))
        self._refill()

    def roll(self, clone: Clone, first: Guest) -> asyncio.Task[None]:
        """Takes clones from another source from now on. The task ends when no old one is on its way."""
        old_starts, self._starts = self._starts, Tasks()
        self.clone = clone
        self._failures, self._last_error = 0, None
        old_starts.cancel()
        while self._ready:
            self.reaper.remove(self._take())
        self.offer(first)
        self._refill()
        return self._retired.start(old_starts.wait())

    async def claim(self, tenant: str) -> Guest:
        """Gives a clone, which is then the caller's to remove. With one ready, this never suspends."""
        if self._closed:
            raise copy.copy(self._closed)
        began = time.monotonic()
        if self._ready:
            guest = self._take()
            self.gate.note_demand()
            asyncio.get_running_loop().call_soon(self._after_hit, time.monotonic() - began)
            return guest
        self._misses.inc()
        with traces.span("wait for a clone", pool=self.name):
            guest = await self._wait_for_clone(tenant)
        self._claim_seconds.observe(time.monotonic() - began)
        return guest

    def _after_hit(self, took_s: float) -> None:
        self._hits.inc()
        self._claim_seconds.observe(took_s)
        self._refill()

    def drop_ready(self) -> list[asyncio.Task[None]]:
        """Removes the ready clones, to free their memory. The pool refills once the host has room."""
        removals = [self.reaper.remove(self._take(), awaited=True) for _ in range(len(self._ready))]
        self._refill()
        return removals

    def note_miss(self) -> None:
        """Raises the target for a claim that found no clone, and went to another node."""
        self._set_target(self._target + 1)
        self._refill()

    def offer(self, guest: Guest) -> None:
        """Takes a clone that is new, or was claimed and not used."""
        if self._closed or guest.ended:
            self.reaper.remove(guest)
        elif waiter := self._waiting.next():
            self.gate.note_demand()
            waiter.set_result(guest)
        elif len(self._ready) < self._target:
            guest.set_owner(lambda _, detail: self._replace(guest, detail))
            guest.suspend()
            self._ready.append(guest)
        else:
            self.reaper.remove(guest)

    @property
    def ready_count(self) -> int:
        return len(self._ready)

    @property
    def waiting_count(self) -> int:
        return len(self._waiting)

    @property
    def is_failing(self) -> bool:
        return self._failures >= _FAILURES_BEFORE_REFUSING and not self._ready

    async def _wait_for_clone(self, tenant: str) -> Guest:
        if self._backoff and self._last_error and self._failures >= _FAILURES_BEFORE_REFUSING:
            raise HostError(str(self._last_error))
        refusal = self._at_capacity(f"{self.limits.max_waiting} callers are waiting", "queue_full")
        waiter = self._waiting.join(tenant, refusal)
        self._set_target(self._target + 1)
        self._refill()
        try:
            async with asyncio.timeout(self.limits.claim_timeout_s * deadlines.SCALE):
                return await waiter
        except BaseException as error:
            self._waiting.leave(tenant, waiter)
            if waiter.done() and not waiter.cancelled() and not waiter.exception():
                self.offer(waiter.result())
            if isinstance(error, TimeoutError):
                why = f"none was ready within {self.limits.claim_timeout_s:g} s"
                raise self._at_capacity(why, "claim_timeout") from None
            raise

    def status(self) -> dict[str, Any]:
        """Returns the counts that `vmpool status` shows."""
        is_full = len(self._ready) == self._target and self._spare is not None and self._spare.prepared
        return {
            "ready": len(self._ready),
            "starting": self._starting,
            "waiting": len(self._waiting),
            "target": self._target,
            "settled": is_full and not (self._starting or self.reaper.removals),
            "last_error": self._last_error and str(self._last_error),
        }

    def close(self, refusal: VmpoolError | None = None) -> asyncio.Future[Any]:
        """Refuses claims at once. The future ends when nothing of the pool is on its way any more."""
        self._closed = refusal = self._closed or refusal or going_away("stopping")
        for timer in (self._backoff, self._shrink, self._held_back):
            if timer:
                timer.cancel()
        self._refuse_waiting(refusal)
        self._starts.cancel()
        removals = self.drop_ready()
        return asyncio.gather(self._starts.wait(), self._retired.wait(), *removals, return_exceptions=True)

    def _take(self) -> Guest:
        guest = self._ready.popleft()
        guest.set_owner(None)
        return guest

    def _at_capacity(self, why: str, reason: str) -> AtCapacity:
        retry_after_s = round(max(0.1, self._start_s * (len(self._waiting) + 1) / self._parallel_starts), 1)
        message = f"The pool `{self.name}` is at capacity: {why}. Try again in {retry_after_s:g} s."
        return AtCapacity(message, retry_after_s, reason)

    def _refill(self) -> None:
        if self._closed or self._backoff:
            return
        wait_s = self.gate.due_in_s() if self.may_grow() else _NO_ROOM_S
        if wait_s and not self._waiting:
            if not self._held_back:
                self._held_back = asyncio.get_running_loop().call_later(max(wait_s, 0.001), self._end_hold)
            return
        wanted = self._target + len(self._waiting) - len(self._ready)
        while self._starting < min(wanted, self._parallel_starts):
            self._starting += 1
            # While there are clones to give, the spare is kept for when it matters.
            if self._spare and not self._ready:
                self._spare.wanted.set()
                self._spare = None
            else:
                self._start(None)
        if not (self._starting or self._spare):
            self._spare = _Spare()
            self._start(self._spare)

    def _start(self, spare: _Spare | None) -> None:
        # A callback, since a task that is cancelled before it begins runs none of its own code.
        self._starts.start(self._start_one(spare)).add_done_callback(lambda _: self._start_ended(spare))

    def _start_ended(self, spare: _Spare | None) -> None:
        if spare and spare is self._spare:
            self._spare = None
        else:
            self._starting -= 1
        self._refill()

    def _end_hold(self) -> None:
        self._held_back = None
        self._refill()

    async def _start_one(self, spare: _Spare | None) -> None:
        began = time.monotonic()
        try:
            with traces.span("start a clone", parent="", pool=self.name):
                guest = await self.clone(not self._waiting, spare.pause if spare else None)
        except Exception as error:
            self._start_failed(error)
        else:
            took_s = time.monotonic() - (spare.resumed_at if spare else began)
            metrics.RESTORE_SECONDS.labels(self.name).observe(took_s)
            if not spare:
                self._start_s += (took_s - self._start_s) / 4
            self._failures, self._last_error = 0, None
            self.offer(guest)

    def _start_failed(self, error: Exception) -> None:
        expected = isinstance(error, HostError)
        self._log.error("Pool %s: %s", self.name, error, exc_info=None if expected else error)
        metrics.POOL_FAILURES.labels(self.name, "start").inc()
        self._last_error = HostError(str(error) if expected else f"Cannot start a sandbox: {error!r}")
        if not self._backoff and not self._closed:
            self._failures += 1
            delay_s = min(_FIRST_BACKOFF_S * 2 ** min(self._failures, 10), _MAX_BACKOFF_S)
            self._backoff = asyncio.get_running_loop().call_later(delay_s, self._end_backoff)
        if self._failures >= _FAILURES_BEFORE_REFUSING:
            self._refuse_waiting(self._last_error)

    def _end_backoff(self) -> None:
        self._backoff = None
        self._refill()

    def _refuse_waiting(self, error: Exception) -> None:
        while waiter := self._waiting.next():
            waiter.set_exception(copy.copy(error))

    def _replace(self, guest: Guest, detail: str) -> None:
        self._log.warning("Pool %s: replacing a ready clone, because %s", self.name, detail)
        metrics.POOL_FAILURES.labels(self.name, "died").inc()
        self._ready.remove(guest)
        self.reaper.remove(guest)
        self._refill()

    def _set_target(self, target: int) -> None:
        self._target = min(target, self.config.max_ready)
        while len(self._ready) > self._target:
            self.reaper.remove(self._take())
        if self._shrink:
            self._shrink.cancel()
        if (surplus := self._target - self.config.min_ready) > 0:
            lower = self.config.min_ready + surplus // 2
            self._shrink = asyncio.get_running_loop().call_later(_SHRINK_EVERY_S, self._set_target, lower)
