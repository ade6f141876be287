"""Sets up a microVM's jail: its user, the files in it, and the jailer's command line."""

import os
import secrets
from pathlib import Path

from vmpool.host import cgroups, namespaces
from vmpool.runtimes.firecracker import network
from vmpool.runtimes.interface import MachineSpec
from vmpool.runtimes.machine import Machine, cgroup_of

API_SOCKET = "api.sock"
_VMM_MIB = 128
# The host's page tables, KVM's, and KVM's reverse map each take 8 bytes for a page of the guest's.
_GUEST_MIB_PER_TABLE_MIB = 128

# Above the ranges that systemd and useradd hand out. So wide that daemons need not agree on ids.
_FIRST_UID, _UID_COUNT = 1_900_000_000, 200_000_000


def new_uid() -> int:
    """Picks a random user id for a jail."""
    return _FIRST_UID + secrets.randbelow(_UID_COUNT)


def root_of(machine: Machine) -> Path:
    """Returns the host's path of a jail's root."""
    program: str = machine.record["program"]
    return machine.directory / program / machine.id / "root"


def set_up(machine: Machine, shared: dict[str, Path]) -> None:
    """Makes the jail's mounts and network, on the thread that will start the jailer.

    Shared files are bound read-only rather than linked, so they may lie on any file system, and every clone
    maps the very same pages.
    """
    namespaces.enter_private_mounts()
    for name, source in shared.items():
        namespaces.bind_read_only(source, root_of(machine) / name)
    namespaces.enter_private_network()
    network.load_rules()
    network.create_tap(machine.record["uid"])
    # A restored guest's programs run at once, and what they dial must find somebody listening.
    machine.listeners = network.open_listeners()


def hand_over(machine: Machine, name: str) -> None:
    """Makes a file in the jail private to the jail's user."""
    path = root_of(machine) / name
    path.chmod(0o600)
    os.chown(path, machine.record["uid"], machine.record["uid"])


def memory_mib(spec: MachineSpec) -> int:
    """Gives the host's limit on a microVM: the guest's memory, its page tables and Firecracker itself."""
    return spec.memory_mib + spec.memory_mib // _GUEST_MIB_PER_TABLE_MIB + _VMM_MIB


def limits(spec: MachineSpec) -> cgroups.Limits:
    """Returns the limits of a microVM's cgroup."""
    # The half CPU is for the thread that emulates devices.
    return cgroups.Limits(memory_mib(spec), spec.vcpus + 0.5, tasks=spec.vcpus + 16)


def command(directory: Path, uid: int, jailer: Path, binary: Path, spec: MachineSpec) -> list[str | Path]:
    """Returns the jailer's command line."""
    largest_file_mib = max(spec.disk_mib, spec.memory_mib)
    return [
        jailer,
        *("--id", directory.name, "--exec-file", binary, "--uid", str(uid), "--gid", str(uid)),
        *("--chroot-base-dir", directory),
        # The jailer starts inside this group. Left to its default, it could move to somebody else's.
        *("--cgroup-version", str(cgroups.version()), "--parent-cgroup", cgroup_of(directory).name),
        *("--resource-limit", f"fsize={largest_file_mib << 20}"),
        *("--", "--api-sock", f"/{API_SOCKET}", "--level", "Warning"),
    ]
