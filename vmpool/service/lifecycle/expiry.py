"""Holds the rules of a sandbox's clocks: when each runs out, what happens then, and how a pause moves them.

A sandbox that holds a user's work is paused, unless its owner or the operator has asked that it end.
"""

import time
from dataclasses import replace
from typing import NamedTuple

from vmpool.config import Config
from vmpool.errors import SandboxGone
from vmpool.saved.lease import Lease
from vmpool.service.caller import Caller
from vmpool.service.sandboxes.sandbox import Cause, Running, Sandbox

_SHORTEST_RENEWAL_S = 300


class Expiry(NamedTuple):
    """Says when one of a sandbox's clocks runs out, and whether that pauses it or ends it."""

    in_s: float
    cause: Cause
    pauses: bool


def next_expiry(sandbox: Sandbox, config: Config) -> Expiry | None:
    """Returns the clock that runs out first. Of several that have run out, one that ends the sandbox wins."""
    lease, now = sandbox.lease, time.time()
    is_running = isinstance(sandbox.state, Running)
    if lease.quarantine or not (is_running or sandbox.is_evictable):
        return None
    pool = config.pools.get(lease.pool)
    is_kept = lease.paused_by_user or (sandbox.was_used and not (pool and pool.on_idle == "kill"))
    pauses = not lease.once and (is_kept or lease.pauses_at_deadline)
    clocks = []
    if lease.deadline is not None:
        cause = Cause("lifetime", f"it reached the end of its time-out of {lease.term_s:g} s")
        clocks.append(Expiry(lease.deadline - now, cause, lease.pauses_at_deadline or lease.paused_by_user))
    elif is_running:
        cause = Cause("idle", f"it expired after {lease.idle_timeout_s:g} s without a call")
        in_s = max(lease.idle_timeout_s - sandbox.idle_s, lease.idle_not_before - now)
        clocks.append(Expiry(in_s, cause, pauses))
    is_named = _has_named_lifetime(lease, config)
    if is_running or is_named:
        cause = Cause("lifetime", f"it reached the end of its lifetime of {round(lease.lifetime_s, 1):g} s")
        clocks.append(Expiry(lease.expires_at - now, cause, pauses and not is_named))
    endings = [clock for clock in clocks if not clock.pauses]
    if not is_running:
        return min(endings, default=None)
    # After a pause has failed, the next try waits.
    retry_in_s = sandbox.retry_pause_at - time.monotonic()
    pausings = [clock._replace(in_s=max(clock.in_s, retry_in_s)) for clock in clocks if clock.pauses]
    return min(endings + pausings, key=lambda clock: max(0, clock.in_s))


def check_may_resume(lease: Lease, paused_at: float, caller: Caller, config: Config) -> None:
    """Raises if a sandbox has no lifetime left, and the caller cannot give it a new one."""
    if lease.expires_at <= paused_at and not (_is_owner(caller, lease) or _has_named_lifetime(lease, config)):
        problem = f"Sandbox {lease.id} was paused at the end of its lifetime. Only its owner can resume it."
        raise SandboxGone(problem, "paused")


def resumed(lease: Lease, paused_at: float, caller: Caller, config: Config) -> Lease:
    """Returns the lease with which a paused sandbox goes on.

    A user's pause stops every clock. The daemon's stops none of those that the owner set. Only the owner's
    resume begins a new lifetime or time-out, so that a token for one sandbox cannot prolong it.
    """
    now = time.time()
    paused_s = max(0.0, now - paused_at)
    stopped_clocks = lease.paused_by_user or bool(lease.quarantine)
    is_owner = _is_owner(caller, lease)
    if (deadline := lease.deadline) is not None and (stopped_clocks or deadline <= now):
        if is_owner or (lease.pauses_at_deadline and deadline <= paused_at):
            lease = lease.with_deadline_in(max(lease.term_s, _SHORTEST_RENEWAL_S))
        else:
            lease = replace(lease, deadline=deadline + paused_s)
    if _has_named_lifetime(lease, config):
        return _with_later_lifetime(lease, paused_s) if stopped_clocks else lease
    if is_owner:
        lease = replace(lease, named_lifetime=False, paused_s=now - lease.created_at)
        return replace(lease, expires_at=now + config.limits.max_lifetime_s)
    return _with_later_lifetime(lease, paused_s)


def postponed(lease: Lease, seconds: float) -> Lease:
    """Returns a lease whose clocks have stood still for so long."""
    deadline = None if lease.deadline is None else lease.deadline + seconds
    return replace(_with_later_lifetime(lease, seconds), deadline=deadline)


def _is_owner(caller: Caller, lease: Lease) -> bool:
    # With `keys_wake`, the owner has asked that traffic resume it.
    return not caller.is_scoped or lease.keys_wake


def _with_later_lifetime(lease: Lease, seconds: float) -> Lease:
    return replace(
        lease,
        paused_s=lease.paused_s + seconds,
        expires_at=lease.expires_at + seconds,
        idle_not_before=lease.idle_not_before + seconds,
    )


def _has_named_lifetime(lease: Lease, config: Config) -> bool:
    if lease.named_lifetime is None:
        return lease.lifetime_s < config.limits.max_lifetime_s - 1
    return lease.named_lifetime
