"""Acts when a sandbox's time runs out, as `expiry` says."""

import time
from dataclasses import dataclass
from functools import partial

from vmpool.errors import DiskFull, SandboxGone, StorageQuotaFull, VmpoolError
from vmpool.host.tasks import logging_failure, until
from vmpool.service.lifecycle import expiry
from vmpool.service.lifecycle.activity import busy_among
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.sandboxes.sandbox import Cause, Paused, Sandbox
from vmpool.service.state import LocalState

_LOOK_S = 0.25
_LONGEST_RETRY_S = 300


@dataclass
class Timekeeper:
    """Pauses and ends the sandboxes whose time is up. No clock runs while the daemon refuses work."""

    local: LocalState
    manager: SandboxManager
    _clocks_are_stopped: bool = False

    async def expire(self, sandbox: Sandbox) -> None:
        """Looks at a sandbox whose timer has fired, and sets the timer again if nothing is due."""
        if self._clocks_are_stopped or self.local.audit.refuses:
            self.manager.set_timer(sandbox, at_least_s=_LOOK_S)
            return
        if (due := self._due(sandbox)) and due.cause.reason == "idle":
            await busy_among([sandbox])
        # With the lock, so that a pause or a new deadline that was asked for in time comes first.
        async with sandbox.lock:
            if not (due := self._due(sandbox)):
                self.manager.set_timer(sandbox)
            elif due.pauses:
                await self._pause(sandbox, due.cause)
            else:
                self.manager.end(sandbox, due.cause)

    async def stop_clocks_while_refusing(self) -> None:
        """Gives every sandbox back the time during which the audit log let no call in."""
        while True:
            await until(lambda: self.local.audit.refuses, _LOOK_S)
            self._clocks_are_stopped, since = True, time.monotonic()
            await until(lambda: not self.local.audit.refuses, _LOOK_S)
            postpone = partial(expiry.postponed, seconds=time.monotonic() - since + _LOOK_S)
            for sandbox in self.local.sandboxes:
                sandbox.restart_idle_time()
                if expiry.next_expiry(sandbox, self.local.config.now) and not sandbox.lease.once:
                    with logging_failure():
                        await self.manager.update(sandbox, postpone)
            self._clocks_are_stopped = False

    def end_long_paused(self) -> None:
        """Ends the sandboxes that have been paused for longer than the operator's limit, if there is one."""
        if not (most_s := self.local.config.now.limits.max_paused_s):
            return
        cutoff = time.time() - most_s
        for sandbox in self.local.sandboxes:
            is_due = isinstance(sandbox.state, Paused) and sandbox.state.saved.manifest.saved_at < cutoff
            if is_due and not sandbox.lock.locked():
                self.manager.end(sandbox, Cause("idle", f"it was paused for more than {most_s:g} s"))

    def _due(self, sandbox: Sandbox) -> expiry.Expiry | None:
        first = expiry.next_expiry(sandbox, self.local.config.now)
        return first if first and first.in_s <= 0 else None

    async def _pause(self, sandbox: Sandbox, cause: Cause) -> None:
        try:
            await self.manager.pause_locked(sandbox, cause.reason)
        except SandboxGone:
            raise
        except VmpoolError as error:
            # Otherwise a tenant that keeps its quota full would have sandboxes that run for ever.
            if time.time() >= sandbox.lease.expires_at and isinstance(error, DiskFull | StorageQuotaFull):
                what = "disk" if isinstance(error, DiskFull) else "quota for saved sandboxes"
                detail = f"its lifetime was over, and it could not be paused, since the {what} is full"
                self.manager.end(sandbox, Cause("lifetime", detail))
            sandbox.retry_pause_at = time.monotonic() + min(sandbox.lease.idle_timeout_s, _LONGEST_RETRY_S)
            self.manager.set_timer(sandbox)
            raise
