"""The API calls that boot, save and load a microVM. Paths are those inside its jail."""

from collections.abc import Sequence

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
_PER_SECOND = {"size": 64 << 10, "refill_time": 1000}


def _console(version: Version) -> list[Request]:
    """An unknown field fails a call, so newer ones go only to releases that have them."""
    return [("PUT", "/serial", {"rate_limiter": _PER_SECOND})] if version >= (1, 16) else []


def _drive(file: str, is_root: bool) -> Request:
    name = file.partition(".")[0]
    body = {"drive_id": name, "path_on_host": file, "is_root_device": is_root, "is_read_only": file != DISK}
    return "PUT", f"/drives/{name}", body


def boot(
    spec: MachineSpec,
    version: Version,
    command: Sequence[str] = (),
    drives: Sequence[str] = (AGENT, TEMPLATE, DISK),
) -> list[Request]:
    """The drives become vda, the root, then vdb and so on."""
    init, *arguments = command or agent_command("vsock", spec.containers)
    line = f"{_KERNEL_ARGUMENTS} {network.KERNEL_ARGUMENT} init={init} -- {' '.join(arguments)}"
    interface = {"iface_id": "eth0", "host_dev_name": network.TAP_NAME, "guest_mac": network.GUEST_MAC}
    return [
        *_console(version),
        ("PUT", "/machine-config", {"vcpu_count": spec.vcpus, "mem_size_mib": spec.memory_mib}),
        ("PUT", "/boot-source", {"kernel_image_path": KERNEL, "boot_args": line}),
        *(_drive(file, is_root=file == drives[0]) for file in drives),
        ("PUT", "/network-interfaces/eth0", interface),
        ("PUT", "/vsock", {"guest_cid": 3, "uds_path": VSOCK}),
        ("PUT", "/entropy", {"rate_limiter": {"bandwidth": _PER_SECOND}}),
        ("PUT", "/actions", {"action_type": "InstanceStart"}),
    ]


def save() -> list[Request]:
    return [
        ("PATCH", "/vm", {"state": "Paused"}),
        (
            "PUT",
            "/snapshot/create",
            {"snapshot_type": "Full", "snapshot_path": NEW + STATE, "mem_file_path": NEW + MEMORY},
        ),
    ]


def go_on() -> list[Request]:
    return [("PATCH", "/vm", {"state": "Resumed"})]


def load(version: Version) -> list[Request]:
    memory = {"backend_type": "File", "backend_path": MEMORY}
    return [
        *_console(version),
        ("PUT", "/snapshot/load", {"snapshot_path": STATE, "mem_backend": memory, "resume_vm": True}),
    ]
