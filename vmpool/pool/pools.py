"""All the configured pools with their sources, and the starts that come from no pool."""

import asyncio
import logging
import os
import shutil
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any

from vmpool.config import Config, PoolConfig
from vmpool.errors import HostError
from vmpool.host.tasks import in_thread, to_the_end
from vmpool.pool.guest import Guest
from vmpool.pool.lull import Lull
from vmpool.pool.origin import Origin
from vmpool.pool.pool import Pool
from vmpool.pool.removals import Removals
from vmpool.pool.restorer import Grants, Restorer
from vmpool.pool.saving import check_restorable, not_restorable, restorer_for
from vmpool.pool.source import CloneSource, open_source
from vmpool.saved.shelf import Saved, Shelf, snapshot_key

log = logging.getLogger(__name__)

_ROOTS_TENANT = "uid:0"


class Pools:
    def __init__(self, config: Config, state_dir: Path, shelf: Shelf) -> None:
        self.lull = Lull()
        self.removals = Removals(self.lull)
        self._config = config
        self._state_dir = state_dir
        self._shelf = shelf
        self._pools: dict[str, Pool] = {}
        self._sources: dict[str, Restorer] = {}
        self._grants: dict[str, Grants] = {}
        self._envs: dict[str, dict[str, str]] = {}
        self._rolling = asyncio.Lock()

    def __iter__(self) -> Iterator[str]:
        return iter(self._pools)

    def __getitem__(self, name: str) -> Pool:
        return self._pools[name]

    def env_of(self, name: str) -> dict[str, str]:
        """The variables of the sandbox that the pool's snapshot was taken of."""
        return self._envs.get(name, {})

    async def open(self) -> None:
        """Proves each pool with one clone, so that a bad setting fails the start and not a caller."""
        for name, settings in self._config.pools.items():
            source, first = await self._open_source(name, settings)
            self._sources[name] = source
            self._pools[name] = Pool(
                name, settings, self._config.limits, source.clone, self.lull, self.removals
            )
            self._pools[name].start(first)
            log.info(
                "Pool %s runs on %s %s: %s", name, source.runtime.name, source.runtime.version, _why(source)
            )
            if source.runtime.warning:
                log.warning("%s", source.runtime.warning)
        await in_thread(self._drop_unused_snapshots)

    async def roll(self, template: str) -> list[str]:
        """Moves the pools of a rebuilt template over to it, and gives their names. Claims go on meanwhile."""
        names = [
            name
            for name, pool in self._config.pools.items()
            if pool.template == template and not pool.snapshot
        ]
        async with self._rolling:
            for name in names:
                source, first = await open_source(self._config, self._config.pools[name], self._state_dir)
                self._sources[name] = source
                await self._pools[name].roll(source.clone, first)
            await in_thread(self._drop_unused_snapshots)
        return names

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))

    def status(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "runtime": source.runtime.name,
                "runtime_version": source.runtime.version,
                "runtime_reason": _why(source),
                "template": source.origin.template["name"],
                **self._pools[name].status(),
            }
            for name, source in self._sources.items()
        }

    async def start_saved(
        self, saved: Saved, pool: str, what: str, is_new: bool, old_runtime: bool, from_disk: bool
    ) -> Guest:
        check_restorable(saved, self._config, what, old_runtime, from_disk)
        saved.users += 1
        try:
            restorer = await self._saved_restorer(saved, pool)
            try:
                return await (restorer.boot_from_disk() if from_disk else restorer.restore(is_new))
            except HostError as error:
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
                guests.append(await restorer.clone_when(written.wait))

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(saving)
                restorer = await self._restorer(Origin.parse(parent.machine.record["origin"]), snapshot, pool)
                for _ in range(count):
                    group.create_task(start(restorer))
            if any(guest.ended for guest in guests):
                raise HostError("Cannot fork the sandbox: a copy stopped as it started. Try again.")
        except BaseException as error:
            await to_the_end(asyncio.gather(*(self.removals.start(guest, awaited=True) for guest in guests)))
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None
        return guests

    def drop_unused(self, parts_in_use: set[str]) -> None:
        if not self._rolling.locked():
            own = {part.key for source in self._sources.values() for part in source.origin.parts.values()}
            self._shelf.drop_unused_parts(parts_in_use | own)

    async def _open_source(self, name: str, settings: PoolConfig) -> tuple[Restorer, Guest]:
        if not settings.snapshot:
            return await open_source(self._config, settings, self._state_dir)
        tenant, _, snapshot = settings.snapshot.rpartition("/")
        if not (saved := self._shelf.get(snapshot_key(tenant or _ROOTS_TENANT, snapshot))):
            raise HostError(
                f"pools.{name}.snapshot names `{settings.snapshot}`, and there is no such snapshot. "
                "Write another tenant's as TENANT/NAME."
            )
        check_restorable(saved, self._config, f"the snapshot `{snapshot}`", old_runtime=False)
        saved.users += 1
        self._envs[name] = saved.manifest.lease["env"]
        restorer = await self._saved_restorer(saved, name)
        return restorer, await restorer.clone()

    async def _saved_restorer(self, saved: Saved, pool: str) -> Restorer:
        await in_thread(lambda: saved.verify(self._shelf.kept))
        return await self._restorer(Origin.parse(saved.manifest.origin), saved.directory, pool)

    async def _restorer(self, origin: Origin, snapshot: Path, pool: str) -> Restorer:
        if pool not in self._grants:
            # A pool that is no longer configured grants nothing.
            settings = self._config.pools.get(pool) or PoolConfig()
            self._grants[pool] = await in_thread(lambda: Grants.of(self._config, settings, self._state_dir))
        return await restorer_for(origin, snapshot, self._shelf.kept, self._grants[pool], self._state_dir)

    def _drop_unused_snapshots(self) -> None:
        """A machine that was restored from one of them keeps what it needs open."""
        used = {source.snapshot for source in self._sources.values()}
        for snapshot in set(self._state_dir.glob("snapshots/*")) - used:
            shutil.rmtree(snapshot, ignore_errors=True)


def _why(source: Restorer) -> str:
    return source.choice.why if isinstance(source, CloneSource) else "its snapshot was taken there"
