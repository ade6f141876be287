"""A microVM's jail: its user, the files in it, and the jailer's command line."""

import os
import secrets
from pathlib import Path

from vmpool.host import cgroups, namespaces
from vmpool.runtimes.firecracker import network
from vmpool.runtimes.machine import Machine

API_SOCKET = "api.sock"

# Above the ranges that systemd and useradd hand out. So wide that daemons need not agree on ids.
_FIRST_UID, _UID_COUNT = 1_900_000_000, 200_000_000


def new_uid() -> int:
    return _FIRST_UID + secrets.randbelow(_UID_COUNT)


def root_of(machine: Machine) -> Path:
    program: str = machine.record["program"]
    return machine.directory / program / machine.id / "root"


def furnish(machine: Machine, shared: dict[str, Path]) -> None:
    """Runs on the thread that will start the jailer.

    Shared files are bound read-only rather than linked, so they may lie on any file system, and
    every clone maps the very same pages.
    """
    namespaces.enter_private_mounts()
    for name, source in shared.items():
        namespaces.bind_read_only(source, root_of(machine) / name)
    namespaces.enter_private_network()
    network.create_tap(machine.record["uid"])


def hand_over(machine: Machine, name: str) -> None:
    path = root_of(machine) / name
    path.chmod(0o600)
    os.chown(path, machine.record["uid"], machine.record["uid"])


def command(machine: Machine, jailer: Path, binary: Path, largest_file_mib: int) -> list[str | Path]:
    uid = str(machine.record["uid"])
    return [
        jailer,
        *("--id", machine.id, "--exec-file", binary, "--uid", uid, "--gid", uid),
        *("--chroot-base-dir", machine.directory),
        # The jailer starts inside this group. Left to its default, it could move to somebody else's.
        *("--cgroup-version", str(cgroups.version()), "--parent-cgroup", machine.cgroup.name),
        *("--resource-limit", f"fsize={largest_file_mib << 20}"),
        *("--", "--api-sock", f"/{API_SOCKET}", "--level", "Warning"),
    ]
