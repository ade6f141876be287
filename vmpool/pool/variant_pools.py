"""Opens a pool for a variant at its first claim, and closes it when claims stop."""

import asyncio
import copy
import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from vmpool import deadlines
from vmpool.config import LiveConfig
from vmpool.errors import AtCapacity, HostError, VmpoolError, host_error
from vmpool.guests.burst_gate import BurstGate
from vmpool.guests.guest import Guest
from vmpool.guests.reaper import Reaper
from vmpool.host.cpu import parallel_tasks
from vmpool.host.tasks import Tasks, in_thread
from vmpool.images.templates import BUILT_IN, Templates
from vmpool.pool.pool import Pool
from vmpool.pool.queue import FairQueue
from vmpool.pool.template import TemplateRestorer
from vmpool.pool.variant_snapshots import VariantSnapshots
from vmpool.pool.variants import Variant, no_template

log = logging.getLogger(__name__)

_IDLE_S = 60
_MOST_IDLE = 16
_RETRY_S = 2


class _Retired(HostError):
    """Tells those who wait at a variant's pool that it was closed, and that they should ask again."""


@dataclass
class _Entry:
    """Holds a variant that is open, or is being opened."""

    opening: asyncio.Task[None] = field(init=False)
    restorer: TemplateRestorer | None = None
    pool: Pool | None = None
    first: Guest | None = None
    """The clone that proved the snapshot. A variant that is claimed once needs no other."""
    error: VmpoolError | None = None
    used_at: float = field(default_factory=time.monotonic)


@dataclass
class VariantPools:
    """Owns the pools of all variants. One that is closed costs only its cached snapshot."""

    config: LiveConfig
    state_dir: Path
    gate: BurstGate
    reaper: Reaper
    may_grow: Callable[[], bool]
    runtime_of: Callable[[str], str]
    """Gives the name of the runtime that a pool runs on."""

    def __post_init__(self) -> None:
        self.snapshots = VariantSnapshots(self.state_dir, self._snapshots_in_use)
        self._templates = Templates(self.state_dir)
        self._entries: dict[Variant, _Entry] = {}
        self._claims = Counter[Variant]()
        # An opening may boot a guest, so tenants take turns at a few of them.
        self._waiting = FairQueue[_Entry](self.config.now.limits.max_waiting)
        self._wanted: dict[asyncio.Future[_Entry], tuple[Variant, str]] = {}
        self._openings = Tasks()
        self._openings_by_tenant = Counter[str]()
        self._endings = Tasks()
        self._closed: VmpoolError | None = None

    async def claim(self, variant: Variant, tenant: str) -> Guest:
        """Gives a clone, which is then the caller's to remove."""
        self._claims[variant] += 1
        try:
            while True:
                entry = self._current(variant)
                if not (entry and entry.pool):
                    await self._wait_until_open(variant, tenant)
                    continue
                entry.used_at = time.monotonic()
                if guest := entry.first:
                    entry.first = None
                    return guest
                with suppress(_Retired):
                    return await entry.pool.claim(tenant)
        finally:
            self._claims -= Counter([variant])

    async def tidy(self) -> None:
        """Closes the pools that nobody claims from, and those whose programs, images or snapshot changed."""
        for variant, entry in list(self._entries.items()):
            if not (entry.pool and entry.restorer):
                continue
            has_changed = await in_thread(partial(entry.restorer.changes, self.config.now)) is not None
            if self._entries.get(variant) is not entry:
                continue
            if has_changed or (self._is_idle(variant) and time.monotonic() - entry.used_at > _IDLE_S):
                self._retire(variant)

    def retire(self, pools: set[str]) -> list[asyncio.Task[None]]:
        """Closes the variants of pools that changed. Their claims go on, with the new settings."""
        return [self._retire(variant) for variant in list(self._entries) if variant.pool in pools]

    def retire_idle(self, keep: int = 0) -> list[asyncio.Task[None]]:
        """Closes the pools that no caller is waiting at, except for the `keep` most recently used."""
        idle = sorted(filter(self._is_idle, self._entries), key=lambda each: -self._entries[each].used_at)
        return [self._retire(variant) for variant in idle[keep:]]

    def retire_users_of(self, image: Path) -> None:
        """Closes the pools that run on a tenant's image, unless a caller is waiting there."""
        for variant in list(filter(self._is_idle, self._entries)):
            if image in variant.parts.images:
                self._retire(variant)

    def drop_ready(self) -> list[asyncio.Task[None]]:
        """Frees the memory that no claim is waiting for."""
        return self.retire_idle()

    def close(self, refusal: VmpoolError) -> asyncio.Future[Any]:
        """Refuses claims from now on. The future ends when no clone is left."""
        self._closed = self._closed or refusal
        while waiter := self._waiting.next():
            waiter.set_exception(copy.copy(refusal))
        self.retire({variant.pool for variant in self._entries})
        return asyncio.gather(self._endings.wait())

    def restorers(self) -> list[TemplateRestorer] | None:
        """Returns what the open variants run on, or None while that is not yet known of one."""
        found = [entry.restorer for entry in self._entries.values() if entry.restorer]
        return found if len(found) == len(self._entries) else None

    def tenants_images(self) -> set[Path]:
        """Returns the tenants' images that open variants run on."""
        return {image for variant in self._entries for image in variant.parts.images}

    def count(self, pool: str) -> int:
        """Returns how many variants of a pool are open."""
        return sum(variant.pool == pool for variant in self._entries)

    def has_idle(self) -> bool:
        """Tells whether a variant is open that no caller is waiting at."""
        return any(map(self._is_idle, self._entries))

    def is_settled(self, pool: str) -> bool:
        """Tells whether nothing is being started or removed for a pool's variants."""
        entries = (entry for variant, entry in self._entries.items() if variant.pool == pool)
        return not self._endings and all(entry.pool and entry.pool.status()["settled"] for entry in entries)

    def _current(self, variant: Variant) -> _Entry | None:
        """Returns a variant's entry, unless its template has been built again or removed since."""
        if self._closed:
            raise copy.copy(self._closed)
        entry = self._entries.get(variant)
        if variant.parts.template or variant.template in BUILT_IN:
            return entry
        if not self._templates.has(variant.template):
            raise no_template(variant.pool, variant.template)
        if entry and entry.restorer and entry.restorer.template != self._templates.find(variant.template):
            self._retire(variant)
            return None
        return entry

    async def _wait_until_open(self, variant: Variant, tenant: str) -> None:
        """Returns once a variant's opening has ended. That goes on if the caller gives up."""
        timeout_s = self.config.now.limits.claim_timeout_s
        try:
            async with asyncio.timeout(timeout_s * deadlines.SCALE):
                entry = self._entries.get(variant) or await self._wait_for_turn(variant, tenant)
                await asyncio.wait([entry.opening])
        except TimeoutError:
            why = f"The template `{variant.template}` did not start within {timeout_s:g} s"
            raise AtCapacity(f"{why}. Try again in {_RETRY_S} s.", _RETRY_S, "claim_timeout") from None
        if entry.error:
            raise copy.copy(entry.error)

    async def _wait_for_turn(self, variant: Variant, tenant: str) -> _Entry:
        self._waiting.limit = self.config.now.limits.max_waiting
        why = f"{self._waiting.limit} callers are waiting for templates to start"
        waiter = self._waiting.join(tenant, AtCapacity(f"{why}. Try again.", _RETRY_S, "queue_full"))
        self._wanted[waiter] = variant, tenant
        try:
            self._begin_openings()
            return await waiter
        finally:
            self._waiting.leave(tenant, waiter)
            del self._wanted[waiter]

    def _begin_openings(self) -> None:
        while len(self._openings) < parallel_tasks() and (waiter := self._waiting.next(self._has_its_share)):
            variant, tenant = self._wanted[waiter]
            if variant not in self._entries:
                self.retire_idle(keep=_MOST_IDLE)
                entry = self._entries[variant] = _Entry()
                entry.opening = self._openings.start(self._open(variant, entry))
                self._openings_by_tenant[tenant] += 1
                entry.opening.add_done_callback(partial(self._end_opening, tenant))
            waiter.set_result(self._entries[variant])

    def _has_its_share(self, tenant: str) -> bool:
        # A tenant's own image can stall its opening for minutes, so one slot is left to the others.
        return self._openings_by_tenant[tenant] >= max(1, parallel_tasks() - 1)

    def _end_opening(self, tenant: str, _: object) -> None:
        self._openings_by_tenant -= Counter([tenant])
        self._begin_openings()

    async def _open(self, variant: Variant, entry: _Entry) -> None:
        config = self.config.now
        try:
            if variant.pool not in config.pools:
                raise HostError(f"The pool `{variant.pool}` was removed. Use another.")
            settings = variant.config_from(config.pools[variant.pool], self.runtime_of(variant.pool))
            restorer = await in_thread(
                lambda: TemplateRestorer(config, settings, self.state_dir, variant.parts)
            )
            entry.restorer = restorer = restorer.cached_in(self.snapshots.directory)
            entry.first = await restorer.first_clone()
        except Exception as error:
            entry.error = _as_refusal(variant, error)
            log.error("%s", entry.error, exc_info=not isinstance(error, VmpoolError | OSError))
            if self._entries.get(variant) is entry:
                del self._entries[variant]
            return
        parts = (self.gate, self.reaper, self.may_grow)
        entry.pool = Pool(variant.pool, settings, config.limits, restorer.clone, *parts)
        entry.pool.start()
        entry.used_at = time.monotonic()

    def _is_idle(self, variant: Variant) -> bool:
        return bool(self._entries[variant].pool) and not self._claims[variant]

    def _retire(self, variant: Variant) -> asyncio.Task[None]:
        entry = self._entries.pop(variant)
        entry.opening.cancel()
        # At once, so that no claim gets one of its clones from now on.
        closing = entry.pool.close(_Retired("")) if entry.pool else None
        return self._endings.start(self._finish_closing(entry, closing))

    async def _finish_closing(self, entry: _Entry, closing: asyncio.Future[Any] | None) -> None:
        await asyncio.wait([entry.opening])
        if closing:
            await closing
        if entry.first:
            await self.reaper.remove(entry.first, awaited=True)
        if entry.restorer:
            # The time of its last use decides which snapshot goes first.
            with suppress(OSError):
                os.utime(entry.restorer.snapshot)

    def _snapshots_in_use(self) -> set[Path]:
        return {entry.restorer.snapshot for entry in self._entries.values() if entry.restorer}


def _as_refusal(variant: Variant, error: Exception) -> VmpoolError:
    if isinstance(error, OSError):
        return host_error(error, f"start the template `{variant.template}`")
    sizes = f"{variant.vcpus} vCPU, {variant.memory_mib} MiB of memory and {variant.disk_mib} MiB of disk"
    cause = str(error) if isinstance(error, VmpoolError) else repr(error)
    return HostError(f"Cannot start the template `{variant.template}` with {sizes}. {cause}")
