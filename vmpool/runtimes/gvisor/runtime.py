"""Boots, checkpoints and restores gVisor sandboxes."""

import fcntl
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, ClassVar

from guest_agent.layout import TUNNEL_FIFOS
from vmpool import paths
from vmpool.agent.connection import Channel
from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.host import namespaces, process
from vmpool.host.capabilities import lacking
from vmpool.host.checks import Check
from vmpool.host.files import file_identity
from vmpool.host.programs import find_program, version_text
from vmpool.host.tasks import in_thread
from vmpool.images.cache import Artifact, Progress
from vmpool.images.rootfs import TREE
from vmpool.runtimes.gvisor import bundle, helpers, release, tracing
from vmpool.runtimes.interface import Capabilities, MachineSpec, SaveCost
from vmpool.runtimes.machine import Launch, Machine

_TO_GUEST, _FROM_GUEST = TUNNEL_FIFOS
_FIFO_BYTES = 1 << 20
_MOUNT_AND_RUN = (
    'mkdir "$1" && mount -t tmpfs -o "nosuid,nodev,mode=700,size=$2m" tmpfs "$1" && shift 2 && exec "$@"'
)
_FIRST_IDLE_WITHOUT_CPU = "20260622"
_FIRST_WITH_EROFS_MOUNTS = "20260126"


def _require_setpcap() -> None:
    """Raises if root lacks CAP_SETPCAP.

    Without it runsc starts all the same, and its file server keeps the daemon's capabilities.
    """
    if os.geteuid() == 0 and lacking(["SETPCAP"]):
        raise HostError("runsc cannot drop its privileges without CAP_SETPCAP. Grant that to the daemon.")


class Gvisor:
    """Runs each machine as a runsc container. `Runtime` describes the methods."""

    name: ClassVar[str] = "gvisor"
    capabilities: ClassVar[Capabilities] = Capabilities(
        agent_file=TREE, prepares_without_snapshot=True, companions=(release.GVISOR_HELPERS,)
    )
    tested_versions: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "x86_64": ("release-20260817.0", "0.0~20240729.0")
    }

    def __init__(self, programs: dict[str, Path]) -> None:
        _require_setpcap()
        self.programs = programs
        self._runsc = programs["runsc"]
        text = version_text(self._runsc)
        if not text.startswith("runsc version "):
            raise HostError(f"{self._runsc} is not runsc. Correct gvisor.binary.")
        self.version = text.removeprefix("runsc version ")
        if release.is_official(self.version) and not bundle.fits_in_a_flag(Path(paths.state_dir())):
            raise HostError(
                f"runsc cannot use {paths.state_dir()}, since its path holds a colon or a comma. "
                "Move the state directory with VMPOOL_HOME."
            )
        self.fingerprint = f"{self.version} {file_identity(self._runsc)} {bundle.FLAGS}"
        self._spins = not release.is_official(self.version, since=_FIRST_IDLE_WITHOUT_CPU)
        self.mounts_images = release.is_official(self.version, since=_FIRST_WITH_EROFS_MOUNTS)
        self._flags = bundle.flags_for(self._runsc)
        # runsc's own --rootless cannot restore, so an ordinary user is root in a namespace instead.
        self._unshare = [find_program("unshare"), "--map-root-user", "--mount"] if os.geteuid() else []
        self.versions = {self.name: self.version}
        self.warning = release.advisory(self.version)

    @staticmethod
    def host_problem() -> str | None:
        return None

    @staticmethod
    def check_host() -> list[Check]:
        return []

    @staticmethod
    def debian_artifacts() -> list[Artifact]:
        return [release.DEBIAN_RUNSC]

    @staticmethod
    def unmet_minimum(config: Config, version: str) -> str | None:
        minimum = config.gvisor.min_version
        return minimum if minimum and release.date_of(version) < release.date_of(minimum) else None

    @staticmethod
    def find(config: Config, containers: bool) -> dict[str, Path]:
        return {"runsc": release.find_runsc(config)}

    @staticmethod
    def install(config: Config, progress: Progress, containers: bool) -> None:
        release.fetch_runsc(config, progress)

    async def boot(self, machine: Machine, spec: MachineSpec, disk_from: Path | None = None) -> None:
        await self._create(machine, spec, "create")
        await in_thread(lambda: self.lower_memory_limit(machine, spec))
        await machine.run(self._command(machine, "start"))

    async def save(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        machine.cgroup.limit_memory(bundle.saving_memory_mib(spec))
        options = ("--compression=none", "--leave-running", f"--image-path={snapshot}")
        await machine.run(self._command(machine, "checkpoint", *options), patiently=True)
        machine.suspend()

    @staticmethod
    def save_cost(machine: Machine, spec: MachineSpec) -> SaveCost:
        heap_mib = machine.cgroup.memory_use().anonymous_bytes >> 20
        return SaveCost(disk_mib=machine.cgroup.memory_bytes() >> 20, memory_mib=2 * heap_mib)

    @staticmethod
    def disk_in_memory(machine: Machine) -> int:
        # The overlay is one deleted file, which only the sentry's descriptors lead to.
        try:
            with os.scandir(f"/proc/{machine.record['pid']}/fd") as descriptors:
                files = (fd for fd in descriptors if "runsc-filestore" in os.readlink(fd))
                return next((512 * file.stat().st_blocks for file in files), 0)
        except OSError:
            # Without CAP_SYS_PTRACE, as in a pod, the disk cannot be told from the guest's memory.
            return max(0, machine.usage()[0] - (machine.record["origin"]["sizes"]["memory_mib"] << 20))

    @staticmethod
    async def resume(machine: Machine, spec: MachineSpec) -> None:
        def unfinished_saves() -> list[int]:
            return [pid for pid in machine.cgroup.members() if b"checkpoint" in process.arguments_of(pid)]

        # A save outlives the daemon that began it, and the guest answers only afterwards.
        for pid in await in_thread(unfinished_saves):
            await machine.wait_while_busy(process.watch_exit(pid))
        await in_thread(lambda: Gvisor.lower_memory_limit(machine, spec))
        machine.unsuspend()

    @staticmethod
    def lower_memory_limit(machine: Machine, spec: MachineSpec) -> bool:
        heap_mib = machine.cgroup.memory_use().anonymous_bytes >> 20
        limit_mib = machine.cgroup.lower_memory_limit(bundle.running_memory_mib(spec, heap_mib))
        return limit_mib <= bundle.running_memory_mib(spec)

    async def prepare(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        await self._create(machine, spec, "create")

    async def restore(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        restore = ("restore", "--detach", f"--image-path={snapshot}")
        if machine.record:
            argv = self._command(machine, *restore, f"--bundle={machine.directory}")
            await machine.run(argv, patiently=True)
        else:
            await self._create(machine, spec, *restore)
        await in_thread(lambda: self.lower_memory_limit(machine, spec))

    @staticmethod
    async def dial(machine: Machine) -> Channel:
        return _open_channel(machine.directory, os.O_RDONLY, os.O_WRONLY)

    @staticmethod
    async def dial_tunnel(machine: Machine) -> Channel:
        # The guest closes its ends during a save, which must not show here.
        return _open_channel(machine.directory / bundle.TUNNEL, os.O_RDWR, os.O_RDWR)

    @staticmethod
    async def open_egress(machine: Machine, into: dict[str, int]) -> None:
        into["tunnel"] = os.open(machine.directory / bundle.TUNNEL / _FROM_GUEST, os.O_RDWR | os.O_NONBLOCK)

    async def open_events(self, machine: Machine, afresh: bool) -> None:
        if not machine.events:
            async with tracing.session(machine, at_creation=False) as file:
                await machine.run(self._command(machine, "trace", "create", "--force", f"--config={file}"))
        with suppress(BlockingIOError):
            while afresh and machine.events and machine.events.recv(1):
                pass

    def check_network(self) -> None:
        """FIFOs need nothing of the host."""

    @staticmethod
    def renewal() -> dict[str, Any]:
        # The guest's clock and random bytes come from the host.
        return {}

    def _command(self, machine: Machine, *arguments: str) -> list[str | Path]:
        flags = (_mark(machine), *self._flags, *bundle.overlay_flags(machine.directory))
        return [*self._unshare, self._runsc, *flags, *arguments, machine.id]

    async def _create(self, machine: Machine, spec: MachineSpec, *command: str) -> None:
        directory = machine.directory
        overlay_dir = directory / bundle.OVERLAY

        def lay_out() -> None:
            limits, strays = bundle.starting_limits(spec), bundle.strays(machine.id)
            machine.create(self.name, limits, strays, spins=self._spins, mark=_mark(machine))
            bundle.make_directories(directory)
            (directory / "config.json").write_text(
                json.dumps(bundle.describe(spec, machine.cgroup, directory))
            )
            for name in (_TO_GUEST, _FROM_GUEST):
                os.mkfifo(directory / name, 0o600)

        def enter(launch: Launch) -> None:
            if not self._unshare:
                namespaces.enter_private_mounts()
                namespaces.mount_tmpfs(overlay_dir, spec.disk_mib)
                launch.env = helpers.enter_directory(self._runsc)
            # The guest holds its input open for writing too, so it sees no end when the daemon leaves.
            # It must not be able to read its output, which a checkpoint would then drain.
            _open_fifo(launch.opened, directory / _FROM_GUEST, os.O_RDONLY)
            launch.stdin = _open_fifo(launch.opened, directory / _TO_GUEST, os.O_RDWR)
            launch.stdout = _open_fifo(launch.opened, directory / _FROM_GUEST, os.O_WRONLY)

        await in_thread(lay_out)
        options = (f"--bundle={directory}", f"--pid-file={directory / 'pid'}")
        async with tracing.session(machine, at_creation=True) if machine.observed else nullcontext() as file:
            trace_flags = [f"--pod-init-config={file}"] if file else []
            argv = self._command(machine, *trace_flags, *command, *options)
            if self._unshare:
                mount = ["/bin/sh", "-c", _MOUNT_AND_RUN, "sh", str(overlay_dir), str(spec.disk_mib)]
                argv[len(self._unshare) : len(self._unshare)] = mount
            await machine.run(argv, enter, patiently=True)
        await machine.set_guest_process(int((directory / "pid").read_text()))


def _mark(machine: Machine) -> str:
    return f"--root={machine.directory / 'runsc'}"


def _open_channel(directory: Path, reading: int, writing: int) -> Channel:
    with ExitStack() as opened:
        from_guest = _open_fifo(opened, directory / _FROM_GUEST, reading)
        to_guest = _open_fifo(opened, directory / _TO_GUEST, writing)
        opened.pop_all()
    return Channel(from_guest, to_guest, outlives_connections=True)


def _open_fifo(opened: ExitStack, path: Path, mode: int) -> int:
    fd = os.open(path, mode | os.O_NONBLOCK)
    opened.callback(os.close, fd)
    with suppress(PermissionError):
        fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _FIFO_BYTES)
    return fd
