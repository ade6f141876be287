"""Where a pool's clones come from: a template, booted once, warmed and snapshotted."""

import asyncio
import logging
import os
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from vmpool import deadlines
from vmpool.config import Config, PoolConfig
from vmpool.errors import HostError, SandboxGone, host_error
from vmpool.gateway.settings import guest_settings
from vmpool.host import cgroups
from vmpool.host.files import flush_files
from vmpool.host.kvm import cpu_identity
from vmpool.host.tasks import in_thread, to_the_end
from vmpool.images import rootfs
from vmpool.images.cache import content_key
from vmpool.pool.guest import Guest
from vmpool.runtimes.interface import MachineSpec, file_identity
from vmpool.runtimes.machine import Machine
from vmpool.runtimes.selection import choose_runtime, remember_failed_boot
from vmpool.text import printable

log = logging.getLogger(__name__)

_MAX_SAVED_OUTPUT_BYTES = 64 << 20
_YIELD_S = 0.5 * deadlines.SCALE


class BootFailed(HostError):
    """The runtime started a guest from nothing, and its agent never answered."""


class CloneSource:
    def __init__(self, config: Config, pool: PoolConfig, state_dir: Path) -> None:
        """Blocks, and raises if the host lacks anything."""
        self.choice = choose_runtime(pool.runtime)
        cgroups.parents()
        template = rootfs.template_image(pool.template).require() / rootfs.IMAGE
        agent = rootfs.agent_image().require()
        self.runtime = self.choice.open(config)
        self.warm_up = rootfs.warm_up(pool.template)
        self._pool = pool
        self._network = guest_settings(config, pool, state_dir) | {"resolver": self.runtime.resolver}
        self.spec = MachineSpec(
            template, agent, pool.vcpus, pool.memory_mib, pool.disk_mib, pool.max_processes
        )
        self._machines = state_dir / "machines"
        host = (os.uname().release, cpu_identity())
        images = (file_identity(template), file_identity(agent / rootfs.IMAGE), self.warm_up)
        key = content_key(map(repr, (self.runtime.fingerprint, host, images, self.spec)))
        self.snapshot = state_dir / "snapshots" / f"{self.runtime.name}-{key}"

    async def first_clone(self) -> Guest:
        """Builds the snapshot unless a sound one is cached. Either way, the clone is its proof."""
        if self.snapshot.exists():
            try:
                return await self.clone()
            except HostError as error:
                log.warning("The cached snapshot does not restore, so it is built again. %s", error)
        log.info("Booting the template `%s` on %s, to snapshot it", self._pool.template, self.runtime.name)
        try:
            await self._build_snapshot()
            return await self.clone()
        except BaseException:
            await in_thread(self._discard_snapshot)
            raise

    async def clone(
        self, yielding: bool = False, pause: Callable[[], Awaitable[object]] | None = None
    ) -> Guest:
        """With `pause`, it prepares the machine and waits for that before it restores."""
        async with self._starting() as start:
            machine = start.machine
            machine.yielding = yielding
            # Not for long, or sandboxes that keep every core busy would starve the pool.
            patience = asyncio.get_running_loop().call_later(_YIELD_S, machine.stop_yielding)
            try:
                if pause:
                    await self.runtime.prepare(machine, self.spec, self.snapshot)
                    machine.stop_yielding()
                    machine.halt()
                    await _unless_it_dies(machine, pause())
                    machine.wake()
                await self.runtime.restore(machine, self.spec, self.snapshot)
                guest = await start.connect(deadlines.RECONNECT_S)
                await self._make_unique(guest)
            finally:
                patience.cancel()
            machine.stop_yielding()
            return guest

    async def _make_unique(self, guest: Guest) -> None:
        # Entropy first, since the interpreter's new seeds come from it. The cell also pages in what
        # the first real cell needs. The clock is set again last, when a call is at its quickest.
        await _call(guest, "renew", {**self.runtime.renewal(), "hostname": f"sandbox-{guest.machine.id[:8]}"})
        await self._configure(guest)
        await guest.open_exits()
        await _call(guest, "network", self._network)
        await _warm(guest, "cell", b"print(end=''); 1")
        if renewal := self.runtime.renewal():
            await _call(guest, "renew", renewal)

    async def _build_snapshot(self) -> None:
        partial = self.snapshot.with_suffix(".partial")

        def publish() -> None:
            flush_files(partial)
            partial.rename(self.snapshot)

        async with self._starting() as start:
            await in_thread(self._discard_snapshot)
            partial.mkdir(0o700, parents=True)
            await self.runtime.boot(start.machine, self.spec)
            try:
                guest = await start.connect(deadlines.BOOT_S)
            except (TimeoutError, SandboxGone):
                raise BootFailed(str(start.machine.failure("its agent never answered"))) from None
            await self._configure(guest)
            await _warm(guest, "cell", self.warm_up)
            await _warm(guest, "command", b"true")
            await guest.link.quiesce()
            guest.end()
            await self.runtime.save(start.machine, partial)
            await in_thread(publish)
            await start.machine.remove()

    def _discard_snapshot(self) -> None:
        for path in (self.snapshot, self.snapshot.with_suffix(".partial")):
            shutil.rmtree(path, ignore_errors=True)

    async def _configure(self, guest: Guest) -> None:
        settings = {
            "sudo": self._pool.sudo,
            "max_processes": self._pool.max_processes,
            "saved_output_bytes": min(_MAX_SAVED_OUTPUT_BYTES, (self._pool.disk_mib << 20) // 16),
            "time_scale": deadlines.SCALE,
        }
        await _call(guest, "configure", settings)

    @asynccontextmanager
    async def _starting(self) -> AsyncIterator["_Start"]:
        """Removes the machine unless the block succeeds, and words the failure for an operator."""
        start = _Start(Machine.new(self._machines))
        try:
            try:
                self._machines.mkdir(0o700, exist_ok=True)
                yield start
            except TimeoutError:
                raise start.machine.failure("its agent did not answer") from None
            except SandboxGone as error:
                raise start.machine.failure(str(error)) from None
            except OSError as error:
                raise host_error(error, "start a sandbox") from None
        except BaseException:
            await to_the_end((start.guest or start.machine).remove())
            raise


class _Start:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.guest: Guest | None = None

    async def connect(self, within_s: float) -> Guest:
        self.guest = Guest(self.machine)
        await self.guest.link.connect(within_s, quiesced=True)
        return self.guest


async def _unless_it_dies(machine: Machine, waiting: Awaitable[object]) -> None:
    task: asyncio.Future[Any] = asyncio.ensure_future(waiting)
    try:
        await asyncio.wait([task, machine.exited], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
    if machine.exited.done():
        raise machine.failure("a prepared machine stopped")


async def _call(guest: Guest, kind: str, arguments: dict[str, Any], source: bytes = b"") -> None:
    arguments = {**arguments, "timeout_s": deadlines.RUNTIME_CALL_S}
    result = await guest.link.call(kind, arguments, source, on_output=lambda *_: None)
    if any(result.get(key) for key in ("failure", "error", "death", "stopped", "exit_code")):
        raise guest.machine.failure(f"its first {kind} gave {printable(repr(result), 500)}")


async def _warm(guest: Guest, kind: str, source: bytes) -> None:
    await _call(guest, kind, {"warm_up": True, "source_bytes": len(source), "keep_bytes": 1024}, source)


async def open_source(config: Config, pool: PoolConfig, state_dir: Path) -> tuple[CloneSource, Guest]:
    """Gives a proven source and its first clone. Only a pool on `auto` ever changes its runtime here."""
    source = await in_thread(lambda: CloneSource(config, pool, state_dir))
    try:
        return source, await source.first_clone()
    except BootFailed as error:
        if not source.choice.may_fall_back:
            raise
        log.warning("%s cannot boot a guest on this host. %s", source.runtime.name, error)
        remember_failed_boot("`vmpool setup` tries again")
        return await open_source(config, pool, state_dir)
