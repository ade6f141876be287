"""Boots, snapshots and restores Firecracker microVMs."""

import asyncio
import errno
import os
import re
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from guest_agent.layout import EVENTS_VSOCK_PORT, GUEST_ADDRESS, TUNNEL_VSOCK_PORT, VSOCK_PORT
from vmpool import deadlines, paths
from vmpool.agent.connection import Channel
from vmpool.config import Config
from vmpool.errors import HostError, host_error
from vmpool.host import namespaces
from vmpool.host.checks import Check
from vmpool.host.files import (
    clone_file,
    copy_untrusted_file,
    file_identity,
    remove_if_present,
    take_untrusted_file,
    untrusted_socket,
)
from vmpool.host.kvm import kvm_problem
from vmpool.host.programs import find_program, require_programs, version_text
from vmpool.host.tasks import in_thread, start_thread
from vmpool.images import kernel
from vmpool.images.cache import Artifact, Progress
from vmpool.images.rootfs import IMAGE
from vmpool.runtimes.firecracker import api, calls, host_checks, jail, network, release
from vmpool.runtimes.interface import Capabilities, MachineSpec, SaveCost
from vmpool.runtimes.machine import Machine

_OLDEST = (1, 12)
_PAUSE_TRIES = 5
_PAUSED_IN_MID_ACCESS = b"Requested a vCPU run with immediate_exit enabled"
# No journal: the disk dies with its machine. No discard, and lazy tables, keep the file sparse.
_MKFS_OPTIONS = (
    "-q",
    "-m0",
    "-O^has_journal,^resize_inode",
    "-Elazy_itable_init=1,nodiscard",
    "-Tdefault",
    "-i8192",
)


def _version_of(program: Path, name: str) -> calls.Version:
    match = re.match(rf"{name} v(\d+)\.(\d+)\.(\d+)", version_text(program), re.IGNORECASE)
    if not match:
        raise HostError(f"{program} is not {name}. Correct the paths under [firecracker].")
    return tuple(map(int, match.groups()))


def _numbers(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]


class Firecracker:
    """Runs each machine as a jailed microVM. `Runtime` describes the methods."""

    name: ClassVar[str] = "firecracker"
    capabilities: ClassVar[Capabilities] = Capabilities(
        agent_file=IMAGE,
        has_disk=True,
        has_own_clock=True,
        guest_address=GUEST_ADDRESS,
        resolver=network.TAP_ADDRESS,
    )
    tested_versions: ClassVar[Mapping[str, tuple[str, ...]]] = {"x86_64": ("1.12.1",)}

    def __init__(self, programs: dict[str, Path]) -> None:
        self.programs = programs
        self._binary, self._jailer, self._kernel = (programs[role] for role in ("binary", "jailer", "kernel"))
        self._version = _version_of(self._binary, "firecracker")
        self.version = ".".join(map(str, self._version))
        if self._version < _OLDEST or _version_of(self._jailer, "jailer") != self._version:
            raise HostError(
                f"{self._binary} is version {self.version}. It must be 1.12 or later, with the jailer of the "
                "same release. Correct the paths under [firecracker], or remove them and run `vmpool setup`."
            )
        if os.path.exists(paths.state_dir()) and os.statvfs(paths.state_dir()).f_flag & (
            os.ST_NODEV | os.ST_NOEXEC
        ):
            raise HostError(
                f"{paths.state_dir()} is mounted nodev or noexec, where no jail works. "
                "Move it with VMPOOL_HOME."
            )
        require_programs("mkfs.ext4", "nft")
        self._mkfs = find_program("mkfs.ext4")
        files = f"{file_identity(self._binary)} {file_identity(self._kernel)}"
        self.fingerprint = f"{self.version} {files} {calls.BOOT_SETTINGS}"
        self.versions = {self.name: self.version, "kernel": kernel.version_of(self._kernel)}
        self.warning = release.advisory(self._version)
        self.mounts_images = True

    @staticmethod
    def host_problem() -> str | None:
        return "the daemon is not root, as the jailer must be" if os.geteuid() else kvm_problem()

    @staticmethod
    def check_host() -> list[Check]:
        system = os.uname()
        return [
            *host_checks.for_kvm(system.release, system.version, system.machine),
            host_checks.reflinks(Path(paths.state_dir())),
        ]

    @staticmethod
    def debian_artifacts() -> list[Artifact]:
        return [kernel.guest_kernel(docker=False), kernel.guest_kernel(docker=True)]

    @staticmethod
    def unmet_minimum(config: Config, version: str) -> str | None:
        minimum = config.firecracker.min_version
        return minimum if minimum and _numbers(version) < _numbers(minimum) else None

    @staticmethod
    def find(config: Config, containers: bool) -> dict[str, Path]:
        binary, jailer = release.find_firecracker(config)
        return {"binary": binary, "jailer": jailer, "kernel": kernel.find_kernel(config, containers)}

    @staticmethod
    def install(config: Config, progress: Progress, containers: bool) -> None:
        release.fetch_firecracker(config, progress)
        if not config.firecracker.kernel:
            kernel.build_kernel(config.images.debian_mirror, progress, containers)

    async def boot(self, machine: Machine, spec: MachineSpec, disk_from: Path | None = None) -> None:
        def make_disk(disk: Path) -> None:
            if disk_from:
                clone_file(disk_from / calls.DISK, disk)
                return
            with disk.open("xb") as file:
                file.truncate(spec.disk_mib << 20)

        await self._lay_out(machine, spec, make_disk)
        if not disk_from:
            await machine.run([self._mkfs, *_MKFS_OPTIONS, jail.root_of(machine) / calls.DISK])
        await self._launch(machine, spec, {calls.KERNEL: self._kernel})
        await _send(machine, calls.boot(spec, self._version))

    async def save(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        def collect() -> None:
            # While it is paused, so that the disk is exactly as the saved memory knows it.
            copy_untrusted_file(jail.root_of(machine) / calls.DISK, snapshot / calls.DISK)
            for name in (calls.STATE, calls.MEMORY):
                take_untrusted_file(jail.root_of(machine) / (calls.NEW + name), snapshot / name)

        # Saving puts a second copy of its memory in the page cache.
        machine.cgroup.limit_memory(jail.memory_mib(spec) + spec.memory_mib)
        await _pause(machine)
        await _send(machine, calls.save())
        await in_thread(collect)

    @staticmethod
    def save_cost(machine: Machine, spec: MachineSpec) -> SaveCost:
        written_bytes = (jail.root_of(machine) / calls.DISK).lstat().st_blocks * 512
        return SaveCost(disk_mib=spec.memory_mib + (written_bytes >> 20))

    @staticmethod
    def disk_in_memory(machine: Machine) -> int:
        return 0

    @staticmethod
    async def resume(machine: Machine, spec: MachineSpec) -> None:
        def remove_leftovers() -> None:
            for name in (calls.STATE, calls.MEMORY):
                remove_if_present(str(jail.root_of(machine) / (calls.NEW + name)))

        # Firecracker answers this only when a save that is still under way has ended.
        await _send(machine, calls.resume())
        await in_thread(remove_leftovers)

    @staticmethod
    def lower_memory_limit(machine: Machine, spec: MachineSpec) -> bool:
        # With the state directory on a tmpfs, the files that it saved stay charged to it.
        files_mib = machine.cgroup.memory_use().shared_bytes >> 20
        return machine.cgroup.lower_memory_limit(jail.memory_mib(spec) + files_mib) <= jail.memory_mib(spec)

    async def prepare(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        await self._lay_out(machine, spec, lambda disk: clone_file(snapshot / calls.DISK, disk))
        await self._launch(machine, spec, {name: snapshot / name for name in (calls.STATE, calls.MEMORY)})

    async def restore(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        if not machine.record:
            await self.prepare(machine, spec, snapshot)
        await _send(machine, calls.load(spec, self._version))

    @staticmethod
    async def dial(machine: Machine) -> Channel:
        return await _dial(machine, VSOCK_PORT)

    @staticmethod
    async def dial_tunnel(machine: Machine) -> Channel:
        return await _dial(machine, TUNNEL_VSOCK_PORT)

    @staticmethod
    async def open_egress(machine: Machine, into: dict[str, int]) -> None:
        def open_inside() -> None:
            namespaces.enter_network_of(machine.record["pid"], machine.record["start_time"])
            into.update(network.open_listeners())

        if machine.listeners:
            into.update(machine.listeners)
            machine.listeners = {}
        else:
            await in_thread(open_inside)

    async def open_events(self, machine: Machine, afresh: bool) -> None:
        answer, attempt_s = b"", deadlines.HANDSHAKE_S
        # The first connection after a restore may go silent.
        async with asyncio.timeout(deadlines.RECONNECT_S):
            while not (answer or machine.events):
                with suppress(TimeoutError, ConnectionResetError, BrokenPipeError):
                    async with asyncio.timeout(attempt_s):
                        answer = await _greet_for_events(machine, afresh)
                attempt_s *= 2
                await asyncio.sleep(0 if answer else deadlines.NUDGE_S)
        if not machine.events:
            raise OSError(errno.ENOTSUP, "its kernel lacks CONFIG_AUDITSYSCALL")

    def check_network(self) -> None:
        def try_out() -> None:
            namespaces.enter_private_network()
            network.load_rules()

        try:
            with ThreadPoolExecutor(1) as own_thread:
                own_thread.submit(try_out).result()
        except OSError as error:
            raise host_error(error, "set up a microVM's network") from None

    @staticmethod
    def renewal() -> dict[str, Any]:
        return {"entropy": os.urandom(64), "clock_ns": time.time_ns()}

    async def _lay_out(self, machine: Machine, spec: MachineSpec, make_disk: Callable[[Path], None]) -> None:
        def lay_out() -> None:
            limits = jail.limits(spec)
            machine.create(self.name, limits, uid=jail.new_uid(), program=self._binary.name)
            jail.root_of(machine).mkdir(parents=True)
            make_disk(jail.root_of(machine) / calls.DISK)
            jail.hand_over(machine, calls.DISK)

        await in_thread(lay_out)

    async def _launch(self, machine: Machine, spec: MachineSpec, files: dict[str, Path]) -> None:
        shared = {**files, calls.AGENT: spec.agent_dir / IMAGE, calls.TEMPLATE: spec.template_image}
        shared |= calls.volume_files(spec)
        argv = jail.command(machine.directory, machine.record["uid"], self._jailer, self._binary, spec)
        await machine.set_guest_process(*await machine.spawn(argv, lambda _: jail.set_up(machine, shared)))
        give_up = time.monotonic() + deadlines.RUNTIME_CALL_S
        while not _api_is_up(machine):
            if machine.exited.done() or time.monotonic() > give_up:
                raise machine.failure("the jailer did not start Firecracker")
            await asyncio.sleep(0.001 * deadlines.SCALE)


async def _dial(machine: Machine, port: int) -> Channel:
    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as stream:
        with untrusted_socket(jail.root_of(machine) / calls.VSOCK) as address:
            stream.connect(address)
        stream.send(f"CONNECT {port}\n".encode())
        # The agent says nothing until it is greeted, so no byte of its own can follow this line.
        if not (await loop.sock_recv(stream, 32)).startswith(b"OK "):
            raise ConnectionRefusedError
        fd = os.dup(stream.fileno())
    return Channel(fd, fd, outlives_connections=False)


async def _greet_for_events(machine: Machine, afresh: bool) -> bytes:
    with socket.socket(fileno=(await _dial(machine, EVENTS_VSOCK_PORT)).read_fd) as stream:
        stream.setblocking(False)
        stream.send(b"0" if afresh else b"1")
        if (answer := await asyncio.get_running_loop().sock_recv(stream, 1)) == b"+":
            machine.events = stream.dup()
        return answer


def _api_is_up(machine: Machine) -> bool:
    """Tells whether the API takes connections.

    The socket's file exists a moment before it accepts connections.
    """
    with (
        suppress(FileNotFoundError, ConnectionRefusedError),
        untrusted_socket(jail.root_of(machine) / jail.API_SOCKET) as address,
        socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe,
    ):
        probe.connect(address)
        return True
    return False


async def _pause(machine: Machine) -> None:
    """Pauses the vCPUs between two accesses to a device, if a few tries allow.

    KVM finishes an access only when the vCPU next runs, and a snapshot does not hold what is pending.
    Firecracker pauses there all the same, but logs that it did.
    """
    for tries_left in reversed(range(_PAUSE_TRIES)):
        machine.console.clear()
        await _send(machine, calls.pause())
        if not (tries_left and machine.console.has_printed(_PAUSED_IN_MID_ACCESS)):
            return
        await _send(machine, calls.resume())


async def _send(machine: Machine, requests: list[api.Request]) -> None:
    def send() -> None:
        with untrusted_socket(jail.root_of(machine) / jail.API_SOCKET) as address:
            api.send_all(address, requests, deadlines.LONGEST_SAVE_S)

    sending = start_thread(send)
    try:
        await machine.wait_while_busy(sending)
        if not sending.done():
            raise machine.failure("Firecracker stopped answering")
        sending.result()
    except api.ApiError as error:
        # A request that fails can end Firecracker, whose exit status then tells more.
        await asyncio.wait([machine.exited], timeout=deadlines.HANDSHAKE_S)
        raise machine.failure(str(error)) from None
    finally:
        # Nobody waits for the thread: removing the machine ends its call.
        sending.cancel()
