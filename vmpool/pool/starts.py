"""The starts that come from no pool: of saved sandboxes, and of forks."""

import asyncio
import logging
import os
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from vmpool.config import LiveConfig, PoolConfig
from vmpool.errors import HostError
from vmpool.host.tasks import in_thread, to_the_end
from vmpool.pool.guest import Guest
from vmpool.pool.origin import Origin
from vmpool.pool.removals import Removals
from vmpool.pool.restorer import Grants, Restorer
from vmpool.pool.saving import check_restorable, not_restorable, restorer_for
from vmpool.saved.shelf import Saved, Shelf

log = logging.getLogger(__name__)


class Starts:
    def __init__(self, config: LiveConfig, state_dir: Path, shelf: Shelf, removals: Removals) -> None:
        self._config = config
        self._state_dir = state_dir
        self._shelf = shelf
        self._removals = removals
        self._grants: dict[str, tuple[object, Grants]] = {}

    async def start_saved(
        self, saved: Saved, pool: str, what: str, is_new: bool, old_runtime: bool, from_disk: bool
    ) -> Guest:
        check_restorable(saved, self._config.now, what, old_runtime, from_disk)
        saved.users += 1
        try:
            restorer = await self._saved_restorer(saved, pool)
            try:
                return await (restorer.boot_from_disk() if from_disk else restorer.restore(is_new))
            except HostError as error:
                log.error("Could not start %s. %s", what, error)
                raise error if from_disk else not_restorable(saved, what, str(error)) from None
        finally:
            saved.users -= 1

    async def start_forks(
        self,
        parent: Guest,
        pool: str,
        snapshot: Path,
        count: int,
        saving: Coroutine[Any, Any, None],
        written: asyncio.Event,
    ) -> list[Guest]:
        """Gives all or none. Machines are prepared while `saving` fills `snapshot` and sets `written`."""
        guests: list[Guest] = []
        # More than the cores, since a start also waits for the kernel.
        turns = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))

        async def start(restorer: Restorer) -> None:
            async with turns:
                try:
                    guests.append(await restorer.clone_when(written.wait))
                except HostError as error:
                    log.error("Could not start a fork. %s", error)
                    raise

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(saving)
                restorer = await self._restorer(Origin.parse(parent.origin), snapshot, pool)
                for _ in range(count):
                    group.create_task(start(restorer))
            if any(guest.ended for guest in guests):
                raise HostError("Cannot fork the sandbox: a copy stopped as it started. Try again.")
        except BaseException as error:
            await to_the_end(asyncio.gather(*(self._removals.start(guest, awaited=True) for guest in guests)))
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None
        return guests

    async def _saved_restorer(self, saved: Saved, pool: str) -> Restorer:
        await in_thread(lambda: saved.verify(self._shelf.kept))
        return await self._restorer(Origin.parse(saved.manifest.origin), saved.directory, pool)

    async def _restorer(self, origin: Origin, snapshot: Path, pool: str) -> Restorer:
        config = self._config.now
        if self._grants.get(pool, (None,))[0] is not config:
            # A pool that is no longer configured grants nothing.
            settings = config.pools.get(pool) or PoolConfig()
            self._grants[pool] = config, await in_thread(lambda: Grants.of(config, settings, self._state_dir))
        return await restorer_for(origin, snapshot, self._shelf.kept, self._grants[pool][1], self._state_dir)
