"""Makes a pool's clones from a template, which is booted once, warmed and snapshotted."""

import copy
import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vmpool import deadlines
from vmpool.config import Config, PoolConfig
from vmpool.errors import HostError, host_error
from vmpool.guests.guest import Guest
from vmpool.guests.restorer import BootFailed, Grants, Pause, Restorer
from vmpool.host.cpu import cpu_identity
from vmpool.host.files import file_identity
from vmpool.host.tasks import in_thread
from vmpool.images import rootfs
from vmpool.images.cache import content_key
from vmpool.images.templates import Templates
from vmpool.pool import warm_up
from vmpool.pool.snapshot_cache import CachedSnapshot, Stamps
from vmpool.pool.variants import NO_PARTS, TenantParts
from vmpool.runtimes.interface import MachineSpec
from vmpool.runtimes.selection import (
    choose_runtime,
    remember_failed_boot,
    remember_that_it_works,
    require_limits,
)
from vmpool.saved.artifacts import ArtifactRef, ArtifactStore
from vmpool.saved.origin import Origin, volume_parts

log = logging.getLogger(__name__)

PRELOADED_SUFFIX = "-preloaded"


class TemplateRestorer(Restorer):
    """Restores clones from a template's snapshot, which it builds whenever that is missing or damaged."""

    _channel_is_clean = True
    _preloads = False

    def __init__(
        self, config: Config, pool: PoolConfig, state_dir: Path, own: TenantParts = NO_PARTS
    ) -> None:
        """Finds the runtime and the images, and raises if the host lacks any. Blocks."""
        self.choice = choose_runtime(pool.runtime)
        require_limits(config)
        self._templates = Templates(state_dir)
        self._own = own
        template = self.template = own.template or self._templates.find(pool.template)
        image, agent = Path(template.image), rootfs.agent_image().require()
        runtime = self.choice.open(config, template.containers)
        sizes = (pool.vcpus, pool.memory_mib, pool.disk_mib, pool.max_processes)
        volumes = tuple((mount.path, mount.image) for mount in own.mounts)
        spec = MachineSpec(image, agent, *sizes, template.containers, volumes=volumes)
        grants = Grants.of(config, pool, state_dir)
        try:
            origin = replace(
                Origin.of(runtime, spec, pool.template, template),
                volumes={mount.path: mount.volume for mount in own.mounts},
                tenant_made=bool(own.template),
            )
            # Machines run from the copies, since an upgrade may replace the originals at any time.
            for part in origin.programs.values():
                ArtifactStore(state_dir).keep(part)
            runtime = origin.open_runtime(ArtifactStore(state_dir))
        except OSError as error:
            raise host_error(error, f"open the template `{pool.template}`") from None
        # A start command before the snapshot sees the pool's variables, so that snapshot is the pool's alone.
        self._boot_network = grants.network if template.start and template.start_once else {"env": {}}
        host = (os.uname().release, cpu_identity())
        images = (file_identity(image), file_identity(agent / rootfs.IMAGE), template, self._boot_network)
        key = content_key(map(repr, (runtime.fingerprint, host, images, spec)))
        super().__init__(origin, state_dir / "snapshots" / f"{runtime.name}-{key}", grants, state_dir)
        # A copy of an image that a save has kept may be deleted while the pool still needs it.
        volumes = volumes if runtime.mounts_images else self.spec.volumes
        self.spec = replace(spec, disk_mib_s=grants.disk_mib_s, volumes=volumes)
        self._use(self.snapshot)

    def preloading(self) -> "TemplateRestorer":
        """Returns one like it, whose clones also hold an interpreter that has imported pandas."""
        other = copy.copy(self)
        other._preloads = True
        other._use(self.snapshot.with_name(self.snapshot.name + PRELOADED_SUFFIX))
        return other

    def cached_in(self, directory: Path) -> "TemplateRestorer":
        """Returns one like it, which keeps its snapshot in another directory."""
        other = copy.copy(self)
        other._use(directory / self.snapshot.name)
        return other

    def _use(self, snapshot: Path) -> None:
        self.snapshot = snapshot
        self._files = CachedSnapshot(self.snapshot)
        self._checked: Stamps | None = None
        """The snapshot's files when their checksums were last right."""
        self._proven: Stamps | None = None
        """The same when the first clone was restored."""

    def is_as_proven(self) -> bool:
        """Tells whether the snapshot is untouched, so that the clones which came from it can be trusted."""
        return self._files.stamps() == self._proven

    def changes(self, config: Config) -> object:
        """Identifies the state of its programs, images and snapshot, or gives None if unchanged. Blocks."""
        try:
            template = self._own.template or self._templates.find(self.origin.template.name)
            files = self.runtime.find(config, template.containers) | {
                "template": Path(template.image),
                "agent": rootfs.agent_image().require() / self.runtime.capabilities.agent_file,
                **volume_parts((mount.path, mount.image) for mount in self._own.mounts),
            }
            parts = {role: ArtifactRef.of(path) for role, path in files.items()}
        except (OSError, HostError):
            # In the middle of an upgrade, perhaps.
            return None
        found = (template, parts, self._files.stamps())
        return None if found == (self.template, self.origin.parts, self._proven) else found

    async def first_clone(self) -> Guest:
        """Builds the snapshot unless a sound one is cached. Either way, the clone is its proof."""
        async with self._files.lock:
            guest = await self._clone_cached() or await self._build_and_clone()
            self._proven = self._checked
        with suppress(OSError):
            remember_that_it_works(self.runtime.name)
        return guest

    async def clone(self, yielding: bool = False, pause: Pause | None = None) -> Guest:
        """Restores a clone, after building the snapshot again if it has been damaged or deleted."""
        if self._files.stamps() != self._checked:
            async with self._files.lock:
                if self._files.stamps() != self._checked and not await self._is_sound():
                    await self._build_snapshot()
        try:
            return await super().clone(yielding, pause)
        except HostError:
            # A failing disk changes data and no time stamp.
            self._checked = None
            raise

    async def _is_sound(self) -> bool:
        stamps = self._files.stamps()
        if damage := await in_thread(self._files.damage):
            log.warning("A pool's snapshot is built again, because %s", damage)
            return False
        self._checked = stamps
        return True

    async def _clone_cached(self) -> Guest | None:
        if self.snapshot.exists() and await self._is_sound():
            try:
                return await super().clone()
            except HostError as error:
                log.warning("The cached snapshot does not restore, so it is built again. %s", error)
        return None

    async def _build_and_clone(self) -> Guest:
        await self._build_snapshot()
        async with self._files.discarded_on_failure():
            return await super().clone()

    async def _warm(self, guest: Guest) -> None:
        # In each clone, so that no two tenants share a server's session keys.
        if self.template.start and not self.template.start_once:
            await warm_up.start(guest, self.origin.template.name, self.template)
        await warm_up.touch_interpreter(guest)
        if self._preloads:
            await warm_up.touch_interpreter(guest, preloaded=True)

    async def _build_snapshot(self) -> None:
        name = self.origin.template.name
        log.info("Booting the template `%s` on %s, to snapshot it", name, self.runtime.name)
        async with self._files.discarded_on_failure(), self._starting() as start:
            await in_thread(self._files.discard)
            self._files.partial.mkdir(0o700, parents=True)
            guest = await self._boot(start)
            await self._configure(guest, self._boot_network)
            # So that the files which each clone rewrites are in the overlay already.
            await guest.link.call("renew", {"timeout_s": deadlines.RUNTIME_CALL_S, "hostname": "sandbox"})
            await warm_up.warm_template(guest, name, self.template)
            if self._preloads:
                await warm_up.preload(guest)
            await guest.link.quiesce()
            guest.end()
            await self.runtime.save(start.machine, self.spec, self._files.partial)
            await start.machine.remove()
            await in_thread(self._files.publish)
        self._checked = self._files.stamps()


async def open_template(config: Config, pool: PoolConfig, state_dir: Path) -> tuple[TemplateRestorer, Guest]:
    """Opens a pool's template, and returns it with its first clone."""
    source = await in_thread(lambda: TemplateRestorer(config, pool, state_dir))
    return await prove(source, config, pool, state_dir)


async def prove(
    source: TemplateRestorer, config: Config, pool: PoolConfig, state_dir: Path
) -> tuple[TemplateRestorer, Guest]:
    """Restores the first clone, and returns it with its restorer.

    A pool on `auto` falls back to the other runtime here, if no guest boots.
    """
    try:
        return source, await source.first_clone()
    except BootFailed as error:
        if not source.choice.may_fall_back:
            raise
        log.warning("%s cannot boot a guest on this host. %s", source.runtime.name, error)
        remember_failed_boot("`vmpool setup` tries again")
        return await open_template(config, pool, state_dir)
