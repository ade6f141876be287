"""Keeps clones beside a pool's plain ones that also hold an interpreter with pandas imported.

They take more memory and are slower to restore, so a pool has none until a caller shows a use for them.
"""

import asyncio
import logging
from dataclasses import dataclass
from typing import Any

from vmpool.config import PoolConfig
from vmpool.errors import HostError, VmpoolError
from vmpool.host.tasks import Tasks
from vmpool.pool.pool import Pool
from vmpool.pool.template import TemplateRestorer

log = logging.getLogger(__name__)

_LEAST_MEMORY_MIB = 512


def may_preload(config: PoolConfig) -> bool:
    """Tells whether a pool is one that can have preloaded clones."""
    is_plain_python = config.template == "python" and not config.snapshot
    has_room = config.min_ready > 0 and config.memory_mib >= _LEAST_MEMORY_MIB
    return config.preload and is_plain_python and has_room


@dataclass
class PreloadedClones:
    """Fills a second pool in the background, with the settings of `plain`."""

    plain: Pool
    restorer: TemplateRestorer

    def __post_init__(self) -> None:
        self._pool: Pool | None = None
        self._opening = Tasks()
        self._opening.start(self._open())

    def if_ready(self) -> Pool | None:
        """Returns the pool if it has a clone to give. Nobody waits for one, since a plain one will do."""
        if self._pool and not self._pool.ready_count:
            self._pool.note_miss()
            return None
        return self._pool

    @property
    def ready_count(self) -> int:
        return self._pool.ready_count if self._pool else 0

    @property
    def is_settled(self) -> bool:
        return self._pool.status()["settled"] if self._pool else not self._opening

    @property
    def is_damaged(self) -> bool:
        return self._pool is not None and not self.restorer.is_as_proven()

    def drop_ready(self) -> list[asyncio.Task[None]]:
        """Removes the ready clones, to free their memory."""
        return self._pool.drop_ready() if self._pool else []

    def close(self, refusal: VmpoolError) -> asyncio.Future[Any]:
        """Stops filling. The future ends when nothing of it is left."""
        self._opening.cancel()
        return asyncio.gather(self._opening.wait(), *([self._pool.close(refusal)] if self._pool else []))

    async def _open(self) -> None:
        plain = self.plain
        try:
            first = await self.restorer.first_clone()
        except HostError as error:
            log.error("Pool %s goes on without preloaded clones. %s", plain.name, error)
            return
        config = plain.config.model_copy(update={"min_ready": 1})
        self._pool = Pool(
            plain.name, config, plain.limits, self.restorer.clone, plain.gate, plain.reaper, plain.may_grow
        )
        self._pool.start(first)
