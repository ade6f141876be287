"""Builds the OCI description of a gVisor sandbox."""

import os
from pathlib import Path
from typing import Any

from guest_agent.layout import AGENT_DIR, TUNNEL_DIR, TUNNEL_FIFOS, agent_command
from vmpool.host import cgroups
from vmpool.host.programs import output_of
from vmpool.host.ungrouped import Ungrouped
from vmpool.images.rootfs import TREE
from vmpool.runtimes.interface import MachineSpec

# These hold inside gVisor's kernel only. The last two are the agent's, which keeps them from its children.
_CAPABILITIES = (
    "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID "
    "SYS_CHROOT SYS_ADMIN SYS_RESOURCE"
)
_FOR_CONTAINERS = "MKNOD NET_ADMIN NET_RAW SYS_PTRACE"
_SENTRY_MIB = 256
FLAGS = (
    "--network=none",
    "--cpu-num-from-quota",
    # The sentry then runs as nobody, with no way to open a host file. An ordinary user has no such id.
    "--directfs=false" if os.geteuid() == 0 else "--ignore-cgroups",
    # The only bind mounts are of the agent, the tunnel and volumes, which never change.
    "--file-access-mounts=exclusive",
    "--host-fifo=open",
    # The sentry's own standard error is /dev/null. This sends its panics to that of runsc: the console.
    "--panic-log=/proc/self/fd/2",
)
TUNNEL, OVERLAY = "tunnel", "overlay"


def flags_for(runsc: Path) -> tuple[str, ...]:
    """Returns the flags for this runsc, and blocks.

    Newer releases would otherwise refuse a restore, because each machine has its own paths.
    """
    validates = "-restore-spec-validation" in output_of(runsc, "flags")
    return (*FLAGS, "--restore-spec-validation=ignore") if validates else FLAGS


def overlay_flags(directory: Path) -> list[str]:
    """Names the overlay's directory, which runsc has taken from this flag since release 20241217.

    Older ones take it from the annotation, and so also work where the flag could not spell the path.
    """
    return [f"--overlay2=root:dir={directory / OVERLAY}"] if fits_in_a_flag(directory) else []


def fits_in_a_flag(directory: Path) -> bool:
    """Tells whether a path is free of the characters that separate a flag's parts."""
    return not {":", ","} & set(str(directory))


def starting_limits(spec: MachineSpec) -> cgroups.Limits:
    """Returns the limits that a sandbox starts with.

    The guest takes this memory limit as its own size, which its agent enforces.
    """
    # Each guest process costs several host threads, and running out of those ends the sandbox.
    return cgroups.Limits(spec.memory_mib, spec.vcpus, tasks=8 * spec.max_processes + 1024)


def running_memory_mib(spec: MachineSpec, heap_mib: int = 0) -> int:
    """Gives the host's backstop, which must also cover the sentry and the overlay, which is in memory.

    `heap_mib` is what the sentry holds after a save or a restore. It cannot be made to give that back.
    """
    return spec.memory_mib + spec.disk_mib + max(_SENTRY_MIB, heap_mib + _SENTRY_MIB // 2)


def saving_memory_mib(spec: MachineSpec) -> int:
    """Gives the limit during a save or a restore, in which the sentry's heap can grow fivefold."""
    return 6 * running_memory_mib(spec)


def strays(machine_id: str) -> list[str]:
    """Returns where runsc may put its socket when the path under its root would be too long."""
    return [f"{path}/runsc-{machine_id}.sock" for path in ("/var/run", "/tmp")]


def make_directories(directory: Path) -> None:
    """Makes the bundle's empty root, and the tunnel's FIFOs."""
    (directory / "root").mkdir()
    (directory / TUNNEL).mkdir(0o700)
    for name in TUNNEL_FIFOS:
        os.mkfifo(directory / TUNNEL / name, 0o600)


def _bind(source: Path, destination: str, access: str) -> dict[str, Any]:
    return {"destination": destination, "type": "bind", "source": str(source), "options": ["bind", access]}


def _volume(destination: str, source: Path) -> dict[str, Any]:
    if source.is_dir():
        return _bind(source, destination, "ro")
    return {"destination": destination, "type": "erofs", "source": str(source), "options": ["ro"]}


def _container_mounts(spec: MachineSpec) -> list[dict[str, Any]]:
    """Returns the mounts that containers need.

    All of these are gVisor's own. Docker's overlays cannot lie on the root's.
    """
    images = {
        "destination": "/var/lib/docker",
        "type": "tmpfs",
        "options": ["suid", "dev", f"size={spec.disk_mib}m"],
    }
    mounts = [
        {"destination": "/sys", "type": "sysfs"},
        {"destination": "/sys/fs/cgroup", "type": "cgroup"},
        images,
    ]
    return [{"source": mount["type"], **mount} for mount in mounts]  # type: ignore[index, dict-item]


def _hooks(spec: MachineSpec, limit_file: Path | None) -> dict[str, Any]:
    """Raises the memory limit once runsc has sized the guest by it, and before a snapshot is loaded."""
    if not limit_file:
        return {}
    arguments = ["sh", "-c", 'echo "$1" >"$2"', "sh", str(saving_memory_mib(spec) << 20), str(limit_file)]
    return {"createRuntime": [{"path": "/bin/sh", "args": arguments}]}


def describe(spec: MachineSpec, cgroup: cgroups.Cgroup | Ungrouped, directory: Path) -> dict[str, Any]:
    """Returns the content of the bundle's `config.json`."""
    names = _CAPABILITIES.split()
    if spec.containers:
        names += _FOR_CONTAINERS.split()
    capabilities = [f"CAP_{name}" for name in names]
    shared_memory = ["nosuid", "nodev", "mode=1777", f"size={spec.memory_mib // 4}m"]
    return {
        "ociVersion": "1.0.2",
        "hostname": "sandbox",
        "root": {"path": "root", "readonly": False},
        "process": {
            "args": agent_command("stdio", spec.containers),
            "cwd": "/",
            "env": [],
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
        },
        "hooks": _hooks(spec, cgroup.memory_limit_file),
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev/shm", "type": "tmpfs", "source": "shm", "options": shared_memory},
            *(_container_mounts(spec) if spec.containers else ()),
            _bind(spec.agent_dir / TREE, AGENT_DIR, "ro"),
            # One by one, so that the guest can write to no directory of the host's.
            *(_bind(directory / TUNNEL / name, f"{TUNNEL_DIR}/{name}", "rw") for name in TUNNEL_FIFOS),
            *(_volume(path, source) for path, source in spec.volumes),
        ],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("pid", "network", "ipc", "uts", "mount")],
            # runsc starts inside the machine's cgroup, and sizes the guest from that group's limits.
            "cgroupsPath": f"/{cgroup.name}" if cgroups.version() == 2 else ".",
        },
        "annotations": {
            "dev.gvisor.spec.rootfs.type": "erofs",
            "dev.gvisor.spec.rootfs.source": str(spec.template_image),
            "dev.gvisor.spec.rootfs.overlay": f"dir={directory / OVERLAY}",
        },
    }
