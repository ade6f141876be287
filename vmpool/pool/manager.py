"""Keeps all pools in line with the configuration, and with the files that they run on."""

import asyncio
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from vmpool.config import Config, LiveConfig
from vmpool.errors import BadRequest, HostError, VmpoolError
from vmpool.guests.burst_gate import BurstGate
from vmpool.guests.guest import Guest
from vmpool.guests.reaper import Reaper
from vmpool.guests.restorer import Restorer
from vmpool.host.tasks import in_thread, uncancellable
from vmpool.pool.pool import Pool
from vmpool.pool.preloaded import PreloadedClones, may_preload
from vmpool.pool.source import PoolSource, open_source
from vmpool.pool.template import PRELOADED_SUFFIX, TemplateRestorer
from vmpool.pool.variant_pools import VariantPools
from vmpool.saved.catalog import SnapshotCatalog

log = logging.getLogger(__name__)

_Opened = dict[str, tuple[PoolSource, Guest]]
"""By pool, its new source and the first clone of that."""


@dataclass
class PoolManager:
    """Owns the pools. It is indexed and iterated by their names."""

    config: LiveConfig
    state_dir: Path
    catalog: SnapshotCatalog
    gate: BurstGate
    reaper: Reaper
    may_grow: Callable[[], bool]
    sources: dict[str, PoolSource] = field(default_factory=dict)
    _pools: dict[str, Pool] = field(default_factory=dict)
    _preloaded: dict[str, PreloadedClones] = field(default_factory=dict)
    _changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    _closed: VmpoolError | None = None

    def __post_init__(self) -> None:
        def runtime_of(pool: str) -> str:
            return self.sources[pool].restorer.runtime.name

        parts = (self.gate, self.reaper, self.may_grow)
        self.variants = VariantPools(self.config, self.state_dir, *parts, runtime_of)

    def __iter__(self) -> Iterator[str]:
        return iter(self._pools)

    def __getitem__(self, name: str) -> Pool:
        return self._pools[name]

    def preload(self, name: str) -> None:
        """Has a pool keep preloaded clones from now on, if it is one that can."""
        restorer, pool = self.sources[name].restorer, self._pools[name]
        is_due = name not in self._preloaded and may_preload(pool.config) and not self._closed
        if is_due and isinstance(restorer, TemplateRestorer) and self.may_grow():
            self._preloaded[name] = PreloadedClones(pool, restorer.preloading())

    def preferring_preloaded(self, name: str) -> Pool:
        """Returns a pool's preloaded clones if one is ready, and else the pool itself."""
        self.preload(name)
        return (name in self._preloaded and self._preloaded[name].if_ready()) or self._pools[name]

    async def apply(self, config: Config, commit: Callable[[], None]) -> list[str]:
        """Changes the pools to a configuration, all or nothing, and returns those that have a new source.

        It calls `commit` at the instant of the change, and claims go on meanwhile. Each new source is proven
        with one clone, so that a bad setting fails here and not for a caller.
        """
        async with self._changing:
            return await self._apply(config, config.pools, commit)

    async def roll(self, template: str) -> list[str]:
        """Moves the pools of a rebuilt template over to it, and gives their names."""
        async with self._changing:
            pools = self.config.now.pools.items()
            names = [name for name, pool in pools if pool.template == template and not pool.snapshot]
            await self._apply(self.config.now, names)
        return names

    async def follow_files(self) -> None:
        """Rolls each pool whose programs, images or snapshot changed, once they are the same at two looks."""
        await self.variants.tidy()
        async with self._changing:
            damaged = [name for name, clones in self._preloaded.items() if clones.is_damaged]
            await uncancellable(asyncio.gather(*self._renew_preloaded(damaged)))
            for name, source in list(self.sources.items()):
                if not isinstance(source.restorer, TemplateRestorer):
                    continue
                earlier = source.changes
                source.changes = await in_thread(partial(source.restorer.changes, self.config.now))
                if source.changes is None:
                    source.failed_changes = source.roll_error = None
                elif source.changes == earlier != source.failed_changes:
                    try:
                        await self._apply(self.config.now, [name])
                    except HostError as error:
                        source.failed_changes, source.roll_error = earlier, str(error)
                        log.error("Pool %s stays on its older files. %s", name, error, extra={"pool": name})

    def drop_ready_clones(self) -> list[asyncio.Task[None]]:
        """Removes every pool's ready clones, and returns the removals."""
        return [removal for pool in self._all() for removal in pool.drop_ready()]

    def close(self, refusal: VmpoolError) -> asyncio.Future[Any]:
        """Refuses claims from now on. The future ends when the ready clones are gone."""
        self._closed = self._closed or refusal
        return asyncio.gather(*(pool.close(refusal) for pool in self._all()))

    def status(self) -> dict[str, dict[str, Any]]:
        """Returns each pool's runtime, template and counts."""
        return {
            name: {
                "runtime": source.restorer.runtime.name,
                "runtime_version": source.restorer.runtime.version,
                "runtime_reason": source.runtime_reason,
                "versions": source.restorer.origin.all_versions,
                "template": source.restorer.origin.template.name,
                "roll_error": source.roll_error,
                **self._counts(name),
            }
            for name, source in self.sources.items()
        }

    def parts_in_use(self) -> set[str] | None:
        """Returns the keys of the programs and images that the pools need, or None while they change."""
        if (restorers := self._restorers()) is None:
            return None
        return {part.key for restorer in restorers for part in restorer.origin.parts.values()}

    def images_in_use(self) -> set[str] | None:
        """Returns the file names of the pools' template images, or None while the pools change."""
        if (restorers := self._restorers()) is None:
            return None
        return {restorer.spec.template_image.name for restorer in restorers}

    def _restorers(self) -> list[Restorer] | None:
        if self._changing.locked() or (of_variants := self.variants.restorers()) is None:
            return None
        return [*(source.restorer for source in self.sources.values()), *of_variants]

    def _all(self) -> list[Pool | PreloadedClones | VariantPools]:
        return [*self._pools.values(), *self._preloaded.values(), self.variants]

    def _counts(self, name: str) -> dict[str, Any]:
        counts = self._pools[name].status() | {"preloaded": 0, "variants": self.variants.count(name)}
        counts["settled"] &= self.variants.is_settled(name)
        if clones := self._preloaded.get(name):
            counts |= {"preloaded": clones.ready_count, "settled": counts["settled"] and clones.is_settled}
        return counts

    def _renew_preloaded(self, names: Iterable[str]) -> list[asyncio.Future[Any]]:
        """Replaces those pools' preloaded clones, and returns the ends of the old ones."""
        endings = []
        for name in self._preloaded.keys() & names:
            endings.append(
                self._preloaded.pop(name).close(HostError(f"The pool `{name}` changed. Try again."))
            )
            if name in self._pools:
                self.preload(name)
        return endings

    async def _apply(
        self, config: Config, names: Iterable[str], commit: Callable[[], None] = lambda: None
    ) -> list[str]:
        opened: _Opened = {}
        try:
            for name in names:
                current = self.sources.get(name)
                if new := await open_source(config, name, current, self.catalog, self.state_dir):
                    opened[name] = new
            if self._closed:
                raise self._closed
        except BaseException:
            for source, first in opened.values():
                source.release()
                self.reaper.remove(first)
            raise
        retired = [self.sources[name] for name in self.sources if name in opened or name not in config.pools]
        endings = self._switch(config, opened)
        commit()
        try:
            await uncancellable(asyncio.gather(*endings))
        finally:
            for source in retired:
                source.release()
        await in_thread(self._drop_unused_snapshots)
        return list(opened)

    def _switch(self, config: Config, opened: _Opened) -> list[asyncio.Future[Any]]:
        endings = [
            self._pools[name].close(BadRequest(f"The pool `{name}` was removed. Use another."))
            for name in self._pools.keys() - config.pools.keys()
        ]
        for name, (source, first) in opened.items():
            self.sources[name] = source
            clone, runtime = source.restorer.clone, source.restorer.runtime
            if name in self._pools:
                endings.append(self._pools[name].roll(clone, first))
            else:
                parts = (self.gate, self.reaper, self.may_grow)
                self._pools[name] = Pool(name, config.pools[name], config.limits, clone, *parts)
                self._pools[name].start(first)
            runs_on = f"{runtime.name} {runtime.version}: {source.runtime_reason}"
            log.info("Pool %s runs on %s", name, runs_on, extra={"pool": name})
            if runtime.warning:
                log.warning("%s", runtime.warning)
        changed = {*opened, *(self._pools.keys() - config.pools.keys())}
        self._pools = {name: self._pools[name] for name in config.pools}
        self.sources = {name: self.sources[name] for name in config.pools}
        for name, pool in self._pools.items():
            if (pool.config, pool.limits) != (config.pools[name], config.limits):
                pool.reconfigure(config.pools[name], config.limits)
                changed.add(name)
        return [*endings, *self._renew_preloaded(changed), *self.variants.retire(changed)]

    def _drop_unused_snapshots(self) -> None:
        """Deletes the cached snapshots of no pool. A machine that came from one keeps what it needs open."""
        used = {source.restorer.snapshot.name for source in self.sources.values()}
        for snapshot in self.state_dir.glob("snapshots/*"):
            # One that is being built again has its name with a suffix.
            if snapshot.stem.removesuffix(PRELOADED_SUFFIX) not in used:
                shutil.rmtree(snapshot, ignore_errors=True)
