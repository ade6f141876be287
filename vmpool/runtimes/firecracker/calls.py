"""Builds the API calls that boot, save and load a microVM. Paths are those inside its jail."""

import platform
from collections.abc import Sequence
from pathlib import Path

from guest_agent.layout import agent_command
from vmpool.runtimes.firecracker import network
from vmpool.runtimes.firecracker.api import Request
from vmpool.runtimes.interface import MachineSpec

Version = tuple[int, ...]

# A snapshot stores these names, and a load opens them again.
KERNEL, AGENT, TEMPLATE, DISK = "kernel", "agent.erofs", "template.erofs", "disk.ext4"
STATE, MEMORY, VSOCK = "state", "memory", "vsock.sock"
NEW = "new-"
"""Before the names of a snapshot that is being written, since the one that was loaded is still in use."""

_KERNEL_ARGUMENTS = "reboot=k panic=1 pci=off console=ttyS0 quiet swiotlb=noforce rootfstype=erofs"
# A restore can leave each vCPU with its own TSC offset, which kvm-clock hides.
# Older releases do not save all the state of asynchronous page faults.
_X86_KERNEL_ARGUMENTS = "clocksource=kvm-clock no-kvmapf"
_PER_SECOND = {"size": 64 << 10, "refill_time": 1000}
_BLOCKS_PER_MIB = 256

# By CPUID leaf and register: AMX's instructions, and its two parts of the XSAVE area.
_AMX_BITS = {(0x7, "edx"): (22, 24, 25), (0xD, "eax"): (17, 18)}

BOOT_SETTINGS = repr((_KERNEL_ARGUMENTS, _X86_KERNEL_ARGUMENTS, _AMX_BITS))
"""These end up in a snapshot, so a pool's is built again when they change."""


def _console(version: Version) -> list[Request]:
    """Limits the rate of the console.

    An unknown field fails a call, so newer ones go only to releases that have them.
    """
    return [("PUT", "/serial", {"rate_limiter": _PER_SECOND})] if version >= (1, 16) else []


def _without_amx() -> Request:
    """Hides AMX from the guest, because a restore loses the contents of its registers."""
    leaves = []
    for (leaf, register), bits in _AMX_BITS.items():
        bitmap = "".join("0" if bit in bits else "x" for bit in reversed(range(32)))
        modifiers = [{"register": register, "bitmap": f"0b{bitmap}"}]
        leaves.append({"leaf": hex(leaf), "subleaf": "0x0", "flags": 1, "modifiers": modifiers})
    return "PUT", "/cpu-config", {"cpuid_modifiers": leaves}


def _disk_limit(spec: MachineSpec) -> list[Request]:
    """Limits a running guest's writable disk. The first pass over the whole disk is free.

    Each bucket holds a second's worth. That must exceed the largest request, which would else never pass.
    """
    if not spec.disk_mib_s:
        return []
    limiter = {
        kind: {
            "size": spec.disk_mib_s * per_mib,
            "refill_time": 1000,
            "one_time_burst": spec.disk_mib * per_mib,
        }
        for kind, per_mib in (("bandwidth", 1 << 20), ("ops", _BLOCKS_PER_MIB))
    }
    return [("PATCH", "/drives/disk", {"drive_id": "disk", "rate_limiter": limiter})]


def _drive(file: str, is_root: bool) -> Request:
    name = file.partition(".")[0]
    body = {"drive_id": name, "path_on_host": file, "is_root_device": is_root, "is_read_only": file != DISK}
    return "PUT", f"/drives/{name}", body


def volume_files(spec: MachineSpec) -> dict[str, Path]:
    """Returns each volume's image by its name in the jail."""
    return {f"volume{number}.erofs": image for number, (_, image) in enumerate(spec.volumes)}


def boot(
    spec: MachineSpec,
    version: Version,
    command: Sequence[str] = (),
    drives: Sequence[str] = (AGENT, TEMPLATE, DISK),
) -> list[Request]:
    """Returns the requests that configure and start a microVM.

    The drives become vda, the root, then vdb and so on. The volumes follow them.
    """
    init, *arguments = command or agent_command("vsock", spec.containers)
    is_x86 = platform.machine() == "x86_64"
    options = f"{_KERNEL_ARGUMENTS} {_X86_KERNEL_ARGUMENTS}" if is_x86 else _KERNEL_ARGUMENTS
    line = f"{options} {network.KERNEL_ARGUMENT} init={init} -- {' '.join(arguments)}"
    interface = {"iface_id": "eth0", "host_dev_name": network.TAP_NAME, "guest_mac": network.GUEST_MAC}
    return [
        *_console(version),
        ("PUT", "/machine-config", {"vcpu_count": spec.vcpus, "mem_size_mib": spec.memory_mib}),
        *([_without_amx()] if is_x86 else []),
        ("PUT", "/boot-source", {"kernel_image_path": KERNEL, "boot_args": line}),
        *(_drive(file, is_root=file == drives[0]) for file in (*drives, *volume_files(spec))),
        ("PUT", "/network-interfaces/eth0", interface),
        ("PUT", "/vsock", {"guest_cid": 3, "uds_path": VSOCK}),
        ("PUT", "/entropy", {"rate_limiter": {"bandwidth": _PER_SECOND}}),
        ("PUT", "/actions", {"action_type": "InstanceStart"}),
        *_disk_limit(spec),
    ]


def pause() -> list[Request]:
    """Returns the request that stops the vCPUs."""
    return [("PATCH", "/vm", {"state": "Paused"})]


def save() -> list[Request]:
    """Writes the snapshot of a microVM that is paused."""
    return [
        (
            "PUT",
            "/snapshot/create",
            {"snapshot_type": "Full", "snapshot_path": NEW + STATE, "mem_file_path": NEW + MEMORY},
        ),
    ]


def resume() -> list[Request]:
    """Returns the request that lets the vCPUs run again."""
    return [("PATCH", "/vm", {"state": "Resumed"})]


def load(spec: MachineSpec, version: Version) -> list[Request]:
    """Returns the requests that load a snapshot and run it."""
    memory = {"backend_type": "File", "backend_path": MEMORY}
    return [
        *_console(version),
        ("PUT", "/snapshot/load", {"snapshot_path": STATE, "mem_backend": memory, "resume_vm": True}),
        *_disk_limit(spec),
    ]
