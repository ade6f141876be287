"""All the configured pools, which follow the configuration and the files that they run on."""

import asyncio
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from vmpool.config import Config, LiveConfig
from vmpool.errors import BadRequest, HostError, VmpoolError
from vmpool.host.tasks import in_thread, to_the_end
from vmpool.pool.guest import Guest
from vmpool.pool.lull import Lull
from vmpool.pool.origin import versions_in
from vmpool.pool.pool import Pool
from vmpool.pool.removals import Removals
from vmpool.pool.source import CloneSource
from vmpool.pool.supply import Supply, open_supply
from vmpool.saved.shelf import Shelf

log = logging.getLogger(__name__)


class Pools:
    def __init__(self, config: LiveConfig, state_dir: Path, shelf: Shelf) -> None:
        self.lull = Lull()
        self.removals = Removals(self.lull)
        self.may_grow: Callable[[], bool] = lambda: True
        self.supplies: dict[str, Supply] = {}
        self._config = config
        self._state_dir = state_dir
        self._shelf = shelf
        self._pools: dict[str, Pool] = {}
        self._changing = asyncio.Lock()
        self._closed: VmpoolError | None = None

    def __iter__(self) -> Iterator[str]:
        return iter(self._pools)

    def __getitem__(self, name: str) -> Pool:
        return self._pools[name]

    async def apply(self, config: Config, commit: Callable[[], None]) -> list[str]:
        """Changes all or nothing, and calls `commit` at the instant of the change. Claims go on meanwhile.

        Each new source is proven with one clone, so that a bad setting fails here and not for a caller.
        Gives the pools that have a new source.
        """
        async with self._changing:
            return await self._apply(config, config.pools, commit)

    async def roll(self, template: str) -> list[str]:
        """Moves the pools of a rebuilt template over to it, and gives their names."""
        async with self._changing:
            pools = self._config.now.pools.items()
            names = [name for name, pool in pools if pool.template == template and not pool.snapshot]
            await self._apply(self._config.now, names)
        return names

    async def follow_files(self) -> None:
        """Rolls each pool whose programs, images or snapshot changed, once they are the same at two looks."""
        async with self._changing:
            for name, supply in list(self.supplies.items()):
                if not isinstance(supply.source, CloneSource):
                    continue
                earlier = supply.news
                supply.news = await in_thread(partial(supply.source.news, self._config.now, self._state_dir))
                if supply.news is None:
                    supply.failed_news = supply.roll_error = None
                elif supply.news == earlier != supply.failed_news:
                    try:
                        await self._apply(self._config.now, [name])
                    except HostError as error:
                        supply.failed_news, supply.roll_error = earlier, str(error)
                        log.error("Pool %s stays on its older files. %s", name, error, extra={"pool": name})

    def close(self, refusal: VmpoolError) -> asyncio.Future[Any]:
        self._closed = self._closed or refusal
        return asyncio.gather(*(pool.close(refusal) for pool in self._pools.values()))

    def status(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "runtime": supply.source.runtime.name,
                "runtime_version": supply.source.runtime.version,
                "runtime_reason": supply.why,
                "versions": versions_in(supply.source.origin_fields),
                "template": supply.source.origin.template["name"],
                "roll_error": supply.roll_error,
                **self._pools[name].status(),
            }
            for name, supply in self.supplies.items()
        }

    def drop_unused(self, parts_in_use: set[str]) -> None:
        if not self._changing.locked():
            sources = (supply.source for supply in self.supplies.values())
            own = {part.key for source in sources for part in source.origin.parts.values()}
            self._shelf.drop_unused_parts(parts_in_use | own)

    async def _apply(
        self, config: Config, names: Iterable[str], commit: Callable[[], None] = lambda: None
    ) -> list[str]:
        opened: dict[str, tuple[Supply, Guest]] = {}
        try:
            for name in names:
                if new := await open_supply(
                    config, name, self.supplies.get(name), self._shelf, self._state_dir
                ):
                    opened[name] = new
            if self._closed:
                raise self._closed
        except BaseException:
            for supply, first in opened.values():
                supply.release()
                self.removals.start(first)
            raise
        retired = [
            self.supplies[name] for name in self.supplies if name in opened or name not in config.pools
        ]
        endings = self._switch(config, opened)
        commit()
        try:
            await to_the_end(asyncio.gather(*endings))
        finally:
            for supply in retired:
                supply.release()
        await in_thread(self._drop_unused_snapshots)
        return list(opened)

    def _switch(self, config: Config, opened: dict[str, tuple[Supply, Guest]]) -> list[asyncio.Task[None]]:
        endings = [
            self._pools[name].close(BadRequest(f"The pool `{name}` was removed. Use another."))
            for name in self._pools.keys() - config.pools.keys()
        ]
        for name, (supply, first) in opened.items():
            self.supplies[name], source = supply, supply.source
            if name in self._pools:
                endings.append(self._pools[name].roll(source.clone, first))
            else:
                pool = Pool(name, config.pools[name], config.limits, source.clone, self.lull, self.removals)
                pool.may_grow = self.may_grow
                pool.start(first)
                self._pools[name] = pool
            runtime = source.runtime
            log.info(
                "Pool %s runs on %s %s: %s",
                name,
                runtime.name,
                runtime.version,
                supply.why,
                extra={"pool": name},
            )
            if runtime.warning:
                log.warning("%s", runtime.warning)
        self._pools = {name: self._pools[name] for name in config.pools}
        self.supplies = {name: self.supplies[name] for name in config.pools}
        for name, pool in self._pools.items():
            if (pool.config, pool.limits) != (config.pools[name], config.limits):
                pool.reconfigure(config.pools[name], config.limits)
        return endings

    def _drop_unused_snapshots(self) -> None:
        """A machine that was restored from one of them keeps what it needs open."""
        used = {supply.source.snapshot for supply in self.supplies.values()}
        for snapshot in self._state_dir.glob("snapshots/*"):
            # One that is being built again has its name with a suffix.
            if snapshot.with_suffix("") not in used:
                shutil.rmtree(snapshot, ignore_errors=True)
