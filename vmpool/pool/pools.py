"""All the configured pools, with their sources."""

import asyncio
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vmpool.config import Config
from vmpool.host.tasks import in_thread
from vmpool.pool.lull import Lull
from vmpool.pool.pool import Pool
from vmpool.pool.removals import Removals
from vmpool.pool.source import CloneSource, open_source

log = logging.getLogger(__name__)


class Pools:
    def __init__(self, config: Config, state_dir: Path) -> None:
        self.lull = Lull()
        self.removals = Removals(self.lull)
        self._config = config
        self._state_dir = state_dir
        self._pools: dict[str, Pool] = {}
        self._sources: dict[str, CloneSource] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._pools)

    def __getitem__(self, name: str) -> Pool:
        return self._pools[name]

    async def open(self) -> None:
        """Proves each pool with one clone, so that a bad setting fails the start and not a caller."""
        for name, settings in self._config.pools.items():
            source, first = await open_source(self._config, settings, self._state_dir)
            self._sources[name] = source
            self._pools[name] = Pool(
                name, settings, self._config.limits, source.clone, self.lull, self.removals
            )
            self._pools[name].start(first)
            log.info(
                "Pool %s runs on %s %s: %s",
                name,
                source.runtime.name,
                source.runtime.version,
                source.choice.why,
            )
            if source.runtime.warning:
                log.warning("%s", source.runtime.warning)
        await in_thread(self._drop_unused_snapshots)

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))

    def status(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "runtime": source.runtime.name,
                "runtime_version": source.runtime.version,
                "runtime_reason": source.choice.why,
                "template": self._pools[name].config.template,
                **self._pools[name].status(),
            }
            for name, source in self._sources.items()
        }

    def _drop_unused_snapshots(self) -> None:
        """A machine that was restored from one of them keeps what it needs open."""
        used = {source.snapshot for source in self._sources.values()}
        for snapshot in set((self._state_dir / "snapshots").iterdir()) - used:
            shutil.rmtree(snapshot, ignore_errors=True)
