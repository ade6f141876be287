"""Starts machines from one snapshot, and renews each before anybody uses it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from vmpool import deadlines
from vmpool.config import Config, PoolConfig
from vmpool.errors import HostError, SandboxGone, host_error
from vmpool.gateway.settings import guest_settings
from vmpool.guests.guest import Guest
from vmpool.host.tasks import uncancellable
from vmpool.runtimes.machine import Machine
from vmpool.saved.artifacts import ArtifactStore
from vmpool.saved.origin import Origin
from vmpool.text import printable

Pause = Callable[[], Awaitable[object]]

_MAX_SAVED_OUTPUT_BYTES = 64 << 20
_YIELD_S = 0.5 * deadlines.SCALE


class BootFailed(HostError):
    """The runtime started a guest from nothing, and its agent never answered."""


@dataclass(frozen=True)
class Grants:
    """Holds what a pool gives its guests now, whatever it gave when their snapshot was taken."""

    sudo: bool | None
    network: dict[str, Any]
    observed: bool
    disk_mib_s: int

    @classmethod
    def of(cls, config: Config, pool: PoolConfig, state_dir: Path) -> "Grants":
        """Reads a pool's settings, and the gateway's certificate. Blocks."""
        network = guest_settings(config, pool, state_dir)
        return cls(pool.sudo, network, config.monitor.enabled, pool.disk_mib_s)


class Restorer:
    """Makes guests from one snapshot."""

    _channel_is_clean = False
    """Whether the agent in the snapshot can hold no half-read frame."""

    def __init__(self, origin: Origin, snapshot: Path, grants: Grants, state_dir: Path) -> None:
        """Opens the runtime that the snapshot needs. Blocks."""
        artifacts = ArtifactStore(state_dir)
        self.origin = origin
        self.runtime = origin.open_runtime(artifacts)
        self.spec = replace(origin.spec(artifacts), disk_mib_s=grants.disk_mib_s)
        if origin.volumes and not self.runtime.mounts_images:
            trees = ((path, artifacts.unpacked(part)) for path, part in origin.volume_images.items())
            self.spec = replace(self.spec, volumes=tuple(trees))
        self.snapshot = snapshot
        self._grants = grants
        self._machines = state_dir / "machines"
        self._machine_details = {"origin": asdict(origin)}

    def gives_the_same_as(self, other: "Restorer") -> bool:
        """Tells whether the other restorer's clones are as good as this one's."""
        is_alike = (self.snapshot, self.origin, self._grants) == (other.snapshot, other.origin, other._grants)
        return is_alike and other.is_as_proven()

    def is_as_proven(self) -> bool:
        """Tells whether its snapshot is unchanged. A user's snapshot is data, and is checked by its owner."""
        return True

    async def clone(self, yielding: bool = False, pause: Pause | None = None) -> Guest:
        """Restores a new copy. A `yielding` start gives way to other work at first.

        With `pause`, it prepares the machine and waits for that before it restores.
        """
        return await self.restore(is_new=True, yielding=yielding, pause=pause)

    async def clone_when(self, snapshot_is_written: Pause) -> Guest:
        """Restores a new copy once its snapshot is written, and prepares what it can meanwhile."""
        if self.runtime.capabilities.prepares_without_snapshot:
            return await self.clone(pause=snapshot_is_written)
        await snapshot_is_written()
        return await self.clone()

    async def boot_from_disk(self) -> Guest:
        """Boots the disk of a snapshot whose memory cannot be restored."""
        async with self._starting() as start:
            guest = await self._boot(start, self.snapshot)
            await self._renew(guest, is_new=True)
            return guest

    async def restore(self, is_new: bool, yielding: bool = False, pause: Pause | None = None) -> Guest:
        """Restores a guest. One that is not new keeps its host name and its seeds."""
        async with self._starting() as start:
            machine = start.machine
            machine.yielding, machine.observed = yielding, self._grants.observed
            # Not for long, or sandboxes that keep every core busy would starve the pool.
            stop_yielding = asyncio.get_running_loop().call_later(_YIELD_S, machine.stop_yielding)
            try:
                if pause:
                    await self.runtime.prepare(machine, self.spec, self.snapshot)
                    machine.stop_yielding()
                    machine.suspend()
                    await _unless_it_dies(machine, pause())
                    machine.unsuspend()
                await self.runtime.restore(machine, self.spec, self.snapshot)
                # In a sandbox that was in use, the agent competes with its owner's programs.
                within_s = deadlines.RECONNECT_S if self._channel_is_clean else deadlines.RUNTIME_CALL_S
                guest = await start.connect(within_s, self._channel_is_clean)
                await self._renew(guest, is_new)
            finally:
                stop_yielding.cancel()
            machine.stop_yielding()
            return guest

    async def _boot(self, start: "Start", disk_from: Path | None = None) -> Guest:
        await self.runtime.boot(start.machine, self.spec, disk_from)
        try:
            return await start.connect(deadlines.BOOT_S, quiesced=True)
        except (TimeoutError, SandboxGone):
            raise BootFailed(str(start.machine.failure("its agent never answered"))) from None

    async def _renew(self, guest: Guest, is_new: bool) -> None:
        # Entropy first, since the interpreters' new seeds come from it. The clock is set again last,
        # when a call is at its quickest.
        identity = {"hostname": f"sandbox-{guest.machine.id[:8]}"} if is_new else {}
        copied = (await _ask(guest, "renew", self.runtime.renewal() | identity)).get("copied")
        if isinstance(copied, str) and not self._channel_is_clean:
            guest.copied_processes = printable(copied, 300)
        await guest.open_egress()
        await self._configure(guest, self._grants.network)
        await self._warm(guest)
        if self._grants.observed:
            # Its claim tries again, and records the gap.
            with suppress(OSError):
                await self.runtime.open_events(guest.machine, afresh=self._channel_is_clean)
        if renewal := self.runtime.renewal():
            await _ask(guest, "renew", renewal)

    async def _warm(self, guest: Guest) -> None:
        """Pages in what the first cell needs.

        A saved sandbox's interpreters may be busy, and are left alone.
        """

    async def _configure(self, guest: Guest, network: dict[str, Any]) -> None:
        settings = {
            **vars(self.origin.template),
            "sudo": self._grants.sudo,
            "max_processes": self.spec.max_processes,
            "memory_bytes": self.spec.memory_mib << 20,
            "saved_output_bytes": min(_MAX_SAVED_OUTPUT_BYTES, (self.spec.disk_mib << 20) // 16),
            "time_scale": deadlines.SCALE,
        }
        # An older agent refuses the key, and never has a volume.
        if self.spec.volumes:
            settings["volumes"] = [path for path, _ in self.spec.volumes]
        await _ask(guest, "configure", settings)
        await _ask(guest, "network", network | {"resolver": self.runtime.capabilities.resolver})

    @asynccontextmanager
    async def _starting(self) -> AsyncIterator["Start"]:
        """Removes the machine unless the block succeeds, and words the failure for an operator."""
        start = Start(Machine.new(self._machines), self.origin)
        start.machine.details = self._machine_details
        try:
            try:
                self._machines.mkdir(0o700, exist_ok=True)
                yield start
            except TimeoutError:
                raise start.machine.failure("its agent did not answer") from None
            except SandboxGone as error:
                # Of a machine that has stopped, `failure` gives the cause itself.
                what = "its agent was cut off" if start.machine.exited.done() else str(error)
                raise start.machine.failure(what) from None
            except OSError as error:
                raise host_error(error, "start a sandbox") from None
        except BaseException:
            await uncancellable((start.guest or start.machine).remove())
            raise


@dataclass
class Start:
    """Holds a machine that is starting, and its guest once it has one."""

    machine: Machine
    origin: Origin
    guest: Guest | None = None

    async def connect(self, within_s: float, quiesced: bool) -> Guest:
        """Makes the guest, and waits for its agent to answer."""
        self.guest = Guest(self.machine, self.origin)
        await self.guest.link.connect(within_s, quiesced)
        return self.guest


async def _unless_it_dies(machine: Machine, waiting: Awaitable[object]) -> None:
    task: asyncio.Future[Any] = asyncio.ensure_future(waiting)
    try:
        await asyncio.wait([task, machine.exited], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
    if machine.exited.done():
        raise machine.failure("a prepared machine stopped")
    task.result()


async def _ask(guest: Guest, kind: str, arguments: dict[str, Any]) -> dict[str, Any]:
    result = await guest.link.call(kind, {"timeout_s": deadlines.RUNTIME_CALL_S, **arguments})
    if "failure" in result:
        raise guest.machine.failure(f"its agent's `{kind}` gave {printable(repr(result), 500)}")
    return result
