"""Starts the guests that come from no pool: those of saved sandboxes, and forks."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vmpool.config import Config, LiveConfig, PoolConfig
from vmpool.errors import HostError
from vmpool.guests.guest import Guest
from vmpool.guests.reaper import Reaper
from vmpool.guests.restorer import Grants, Restorer
from vmpool.host.cpu import cpu_identity, cpu_mismatch, parallel_tasks
from vmpool.host.tasks import in_thread, uncancellable
from vmpool.runtimes.selection import RUNTIMES
from vmpool.saved.artifacts import ArtifactStore
from vmpool.saved.origin import Origin
from vmpool.saved.store import Saved

log = logging.getLogger(__name__)

_Save = Coroutine[Any, Any, None]


@dataclass(frozen=True)
class RestoreOptions:
    """Holds what a caller may ask of a restore."""

    from_disk: bool = False
    """Boots the saved disk, and leaves the memory out."""
    old_runtime: bool = False
    """The operator's consent to a runtime below the minimum version."""


AS_SAVED = RestoreOptions()


def check_restorable(saved: Saved, config: Config, options: RestoreOptions = AS_SAVED) -> None:
    """Raises if this host cannot or may not restore it."""
    origin = saved.manifest.origin
    minimum = RUNTIMES[origin.runtime].unmet_minimum(config, origin.runtime_version)
    if minimum and not options.old_runtime:
        raise HostError(
            f"{saved.title} runs only on {origin.runtime} {origin.runtime_version}, below this host's "
            f"minimum of {minimum}. Its data is kept. "
            "An operator can accept that with `--accept-old-runtime`."
        )
    if options.from_disk and not origin.capabilities.has_disk:
        why = f"{origin.runtime} saves files and memory as one"
        raise HostError(f"{saved.title} cannot start from its disk: {why}.")
    if not options.from_disk and (mismatch := cpu_mismatch(saved.manifest.cpu, cpu_identity())):
        raise _not_restorable(saved, f"{mismatch}.")


def _not_restorable(saved: Saved, why: str) -> HostError:
    message = f"The memory of {saved.title} cannot be restored: {why} Its data is kept."
    if saved.manifest.origin.capabilities.has_disk:
        message += " To start it with its files but no variables or processes, use from_disk (`--from-disk`)."
    return HostError(message)


class GuestStarter:
    """Restores saves under the present settings of their pools."""

    def __init__(self, config: LiveConfig, state_dir: Path, reaper: Reaper) -> None:
        self._config = config
        self._state_dir = state_dir
        self._reaper = reaper
        self._grants: dict[str, tuple[Config, Grants]] = {}

    async def start_saved(self, saved: Saved, pool: str, options: RestoreOptions) -> Guest:
        """Restores a paused sandbox as itself, or a named snapshot as a new copy."""
        check_restorable(saved, self._config.now, options)
        with saved.in_use():
            await in_thread(lambda: saved.verify(ArtifactStore(self._state_dir)))
            restorer = await self._restorer(saved.manifest.origin, saved.directory, pool)
            try:
                if options.from_disk:
                    return await restorer.boot_from_disk()
                return await restorer.restore(is_new=saved.manifest.name is not None)
            except HostError as error:
                log.error("Could not start %s. %s", saved.title, error)
                raise error if options.from_disk else _not_restorable(saved, str(error)) from None

    async def start_forks(
        self, origin: Origin, pool: str, snapshot: Path, count: int, saving: _Save, written: asyncio.Event
    ) -> list[Guest]:
        """Starts all copies or none. They are prepared while `saving` fills `snapshot` and sets `written`."""
        guests: list[Guest] = []
        slots = asyncio.Semaphore(parallel_tasks())

        async def start(restorer: Restorer) -> None:
            async with slots:
                try:
                    guests.append(await restorer.clone_when(written.wait))
                except HostError as error:
                    log.error("Could not start a fork. %s", error)
                    raise

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(saving)
                restorer = await self._restorer(origin, snapshot, pool)
                for _ in range(count):
                    group.create_task(start(restorer))
            if any(guest.ended for guest in guests):
                raise HostError("Cannot fork the sandbox: a copy stopped as it started. Try again.")
        except BaseException as error:
            removals = [self._reaper.remove(guest, awaited=True) for guest in guests]
            await uncancellable(asyncio.gather(*removals))
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None
        return guests

    async def _restorer(self, origin: Origin, snapshot: Path, pool: str) -> Restorer:
        config = self._config.now
        if pool not in self._grants or self._grants[pool][0] is not config:
            # A pool that is no longer configured grants nothing.
            settings = config.pools.get(pool) or PoolConfig()
            self._grants[pool] = config, await in_thread(lambda: Grants.of(config, settings, self._state_dir))
        grants = self._grants[pool][1]
        return await in_thread(lambda: Restorer(origin, snapshot, grants, self._state_dir))
