"""Where a pool's clones come from: a template, booted once, warmed and snapshotted."""

import logging
import os
import shutil
from pathlib import Path

from vmpool import deadlines
from vmpool.config import Config, PoolConfig
from vmpool.errors import HostError, host_error
from vmpool.host.files import file_identity, flush_files
from vmpool.host.kvm import cpu_identity
from vmpool.host.tasks import in_thread
from vmpool.images import rootfs
from vmpool.images.cache import content_key
from vmpool.images.templates import Templates
from vmpool.pool import warm_up
from vmpool.pool.guest import Guest
from vmpool.pool.origin import Origin
from vmpool.pool.restorer import BootFailed, Grants, Restorer
from vmpool.runtimes.interface import MachineSpec
from vmpool.runtimes.selection import RUNTIMES, choose_runtime, remember_failed_boot, require_limits
from vmpool.saved.kept import Kept, Part

log = logging.getLogger(__name__)


class CloneSource(Restorer):
    _channel_is_clean = True

    def __init__(self, config: Config, pool: PoolConfig, state_dir: Path) -> None:
        """Blocks, and raises if the host lacks anything."""
        self.choice = choose_runtime(pool.runtime)
        require_limits(config)
        template = self.template = Templates(state_dir).find(pool.template)
        image, agent = Path(template.image), rootfs.agent_image().require()
        runtime = self.choice.open(config, template.containers)
        sizes = (pool.vcpus, pool.memory_mib, pool.disk_mib, pool.max_processes)
        spec = MachineSpec(image, agent, *sizes, template.containers)
        grants = Grants.of(config, pool, state_dir)
        try:
            origin = Origin.of(runtime, spec, pool.template, template)
            # Machines run from the copies, since an upgrade may replace the originals at any time.
            for part in origin.programs.values():
                Kept(state_dir).keep(part)
            runtime = origin.open_runtime(Kept(state_dir))
        except OSError as error:
            raise host_error(error, f"open the template `{pool.template}`") from None
        # A start command sees the pool's variables, so its snapshot is that pool's alone.
        self._boot_network = grants.network if template.start else {"env": {}}
        host = (os.uname().release, cpu_identity())
        images = (file_identity(image), file_identity(agent / rootfs.IMAGE), template, self._boot_network)
        key = content_key(map(repr, (runtime.fingerprint, host, images, spec)))
        super().__init__(
            origin, runtime, spec, state_dir / "snapshots" / f"{runtime.name}-{key}", grants, state_dir
        )

    def news(self, config: Config, state_dir: Path) -> object:
        """Blocks. Tells one state of its programs and images from another. None while they are unchanged."""
        try:
            template = Templates(state_dir).find(self.origin.template["name"])
            files = RUNTIMES[self.runtime.name].find(config, template.containers) | {
                "template": Path(template.image),
                "agent": rootfs.agent_image().require() / self.runtime.agent_part,
            }
            found = template, {role: Part.of(path) for role, path in files.items()}
        except (OSError, HostError):
            # In the middle of an upgrade, perhaps.
            return None
        return None if found == (self.template, self.origin.parts) else found

    async def first_clone(self) -> Guest:
        """Builds the snapshot unless a sound one is cached. Either way, the clone is its proof."""
        if self.snapshot.exists():
            try:
                return await self.clone()
            except HostError as error:
                log.warning("The cached snapshot does not restore, so it is built again. %s", error)
        log.info(
            "Booting the template `%s` on %s, to snapshot it", self.origin.template["name"], self.runtime.name
        )
        try:
            await self._build_snapshot()
            return await self.clone()
        except BaseException:
            await in_thread(self._discard_snapshot)
            raise

    async def _warm(self, guest: Guest) -> None:
        await warm_up.touch_interpreter(guest)

    async def _build_snapshot(self) -> None:
        partial = self.snapshot.with_suffix(".partial")

        def publish() -> None:
            flush_files(partial)
            partial.rename(self.snapshot)

        async with self._starting() as start:
            await in_thread(self._discard_snapshot)
            partial.mkdir(0o700, parents=True)
            guest = await self._boot(start)
            await self._configure(guest, self._boot_network)
            # So that the files which each clone rewrites are in the overlay already.
            await guest.link.call("renew", {"timeout_s": deadlines.RUNTIME_CALL_S, "hostname": "sandbox"})
            await warm_up.warm_template(guest, self.origin.template["name"], self.template)
            await guest.link.quiesce()
            guest.end()
            await self.runtime.save(start.machine, self.spec, partial)
            await start.machine.remove()
            await in_thread(publish)

    def _discard_snapshot(self) -> None:
        for path in (self.snapshot, self.snapshot.with_suffix(".partial")):
            shutil.rmtree(path, ignore_errors=True)


async def open_source(config: Config, pool: PoolConfig, state_dir: Path) -> tuple[CloneSource, Guest]:
    return await prove(await in_thread(lambda: CloneSource(config, pool, state_dir)), config, pool, state_dir)


async def prove(
    source: CloneSource, config: Config, pool: PoolConfig, state_dir: Path
) -> tuple[CloneSource, Guest]:
    """Gives a proven source and its first clone. Only a pool on `auto` ever changes its runtime here."""
    try:
        return source, await source.first_clone()
    except BootFailed as error:
        if not source.choice.may_fall_back:
            raise
        log.warning("%s cannot boot a guest on this host. %s", source.runtime.name, error)
        remember_failed_boot("`vmpool setup` tries again")
        return await open_source(config, pool, state_dir)
