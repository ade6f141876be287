"""Opens what a pool is filled from: a template's snapshot, or a named one."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.guests.guest import Guest
from vmpool.guests.restore import check_restorable
from vmpool.guests.restorer import Grants, Restorer
from vmpool.host.tasks import in_thread
from vmpool.pool.template import TemplateRestorer, prove
from vmpool.runtimes.selection import require_limits
from vmpool.saved.artifacts import ArtifactStore
from vmpool.saved.catalog import SnapshotCatalog
from vmpool.saved.store import Saved, snapshot_key


@dataclass
class PoolSource:
    """Holds a pool's restorer, and what is known of changes to its files."""

    restorer: Restorer
    runtime_reason: str
    saved: Saved | None = None
    """The named snapshot, if the pool runs one."""
    changes: object = None
    """What `TemplateRestorer.changes` gave at the last look."""
    failed_changes: object = None
    roll_error: str | None = None

    @property
    def image_built_at(self) -> float:
        with suppress(OSError):
            return self.restorer.spec.template_image.stat().st_mtime
        return 0

    def release(self) -> None:
        """Lets its named snapshot be removed."""
        if self.saved:
            self.saved.users -= 1


async def open_source(
    config: Config, name: str, current: PoolSource | None, catalog: SnapshotCatalog, state_dir: Path
) -> tuple[PoolSource, Guest] | None:
    """Opens a pool's source, and proves it with a first clone.

    Returns None if the current source would give the same clones.
    """
    pool = config.pools[name]
    if not pool.snapshot:
        template = await in_thread(lambda: TemplateRestorer(config, pool, state_dir))
        if current and template.gives_the_same_as(current.restorer):
            return None
        template, first = await prove(template, config, pool, state_dir)
        return PoolSource(template, template.choice.why), first
    require_limits(config)
    tenant, _, snapshot = pool.snapshot.rpartition("/")
    if not (saved := await catalog.obtain(snapshot_key(tenant or f"uid:{os.geteuid()}", snapshot))):
        raise HostError(
            f"pools.{name}.snapshot names `{pool.snapshot}`, and there is no such snapshot. "
            "Write another tenant's as TENANT/NAME."
        )
    check_restorable(saved, config)

    def open_restorer() -> Restorer:
        saved.verify(ArtifactStore(state_dir))
        return Restorer(saved.manifest.origin, saved.directory, Grants.of(config, pool, state_dir), state_dir)

    with saved.in_use():
        restorer = await in_thread(open_restorer)
        if current and restorer.gives_the_same_as(current.restorer):
            return None
        first = await restorer.clone()
        saved.users += 1
        return PoolSource(restorer, "its snapshot was taken there", saved), first
