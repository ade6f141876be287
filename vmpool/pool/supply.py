"""What one pool is filled from, as a configuration has it: a template's snapshot, or a named one."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.host.tasks import in_thread
from vmpool.pool.guest import Guest
from vmpool.pool.origin import Origin
from vmpool.pool.restorer import Grants, Restorer
from vmpool.pool.saving import check_restorable, restorer_for
from vmpool.pool.source import CloneSource, prove
from vmpool.runtimes.selection import require_limits
from vmpool.saved.shelf import Saved, Shelf, snapshot_key


@dataclass
class Supply:
    source: Restorer
    saved: Saved | None = None
    news: object = None
    """What `CloneSource.news` gave at the last look."""
    failed_news: object = None
    roll_error: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    """The variables of the sandbox that a named snapshot was taken of."""

    @property
    def why(self) -> str:
        return (
            self.source.choice.why if isinstance(self.source, CloneSource) else "its snapshot was taken there"
        )

    @property
    def image_built_at(self) -> float:
        with suppress(OSError):
            return self.source.spec.template_image.stat().st_mtime
        return 0

    def release(self) -> None:
        if self.saved:
            self.saved.users -= 1


async def open_supply(
    config: Config, name: str, current: Supply | None, shelf: Shelf, state_dir: Path
) -> tuple[Supply, Guest] | None:
    """Proves it with a first clone. Gives None if the current one would give the same clones."""
    pool = config.pools[name]
    if not pool.snapshot:
        source = await in_thread(lambda: CloneSource(config, pool, state_dir))
        if current and source.gives_the_same_as(current.source):
            return None
        source, first = await prove(source, config, pool, state_dir)
        return Supply(source), first
    require_limits(config)
    saved = await _named_snapshot(config, name, shelf)
    saved.users += 1
    try:
        await in_thread(lambda: saved.verify(shelf.kept))
        grants = await in_thread(lambda: Grants.of(config, pool, state_dir))
        origin = Origin.parse(saved.manifest.origin)
        restorer = await restorer_for(origin, saved.directory, shelf.kept, grants, state_dir)
        if current and restorer.gives_the_same_as(current.source):
            return None
        first = await restorer.clone()
        saved.users += 1
        return Supply(restorer, saved, env=saved.manifest.lease["env"]), first
    finally:
        saved.users -= 1


async def _named_snapshot(config: Config, name: str, shelf: Shelf) -> Saved:
    wanted = config.pools[name].snapshot or ""
    tenant, _, snapshot = wanted.rpartition("/")
    if not (saved := await shelf.obtain(snapshot_key(tenant or f"uid:{os.geteuid()}", snapshot))):
        raise HostError(
            f"pools.{name}.snapshot names `{wanted}`, and there is no such snapshot. "
            "Write another tenant's as TENANT/NAME."
        )
    check_restorable(saved, config, f"the snapshot `{snapshot}`", old_runtime=False)
    return saved
