"""Does the work of the first process: it builds the file systems, and renews a restored machine."""

import ctypes
import fcntl
import os
import resource
import socket
import struct
import time
from contextlib import suppress

from guest_agent import cells, libc, memory
from guest_agent.kernel_events import kernel_events
from guest_agent.layout import AGENT_DIR
from guest_agent.mounts import BIND, MOVE, NO_ACCESS_TIME, NO_DEVICES, NO_SETUID, READ_ONLY, mount
from guest_agent.operation import Operation
from guest_agent.settings import settings

_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_DROP_FROM_BOUNDING_SET, _CAP_SYS_ADMIN, _CAP_SYS_RESOURCE = 24, 21, 24
_OPEN_FILES = 16384
_MAX_SLEW_US = 1_000_000
_BOOT_ID = "/dev/.boot_id"

_has_disk = False


def mount_file_systems(containers: bool) -> None:
    """Replaces the agent image, as a microVM's root, by the template under an overlay."""
    global _has_disk
    _has_disk = True
    mount("tmpfs", "/mnt", "tmpfs")
    mount("/dev/vdb", "/mnt/template", "erofs", READ_ONLY)
    mount("/dev/vdc", "/mnt/disk", "ext4", NO_ACCESS_TIME, "noinit_itable")
    for name in ("upper", "work"):
        os.makedirs(f"/mnt/disk/{name}", exist_ok=True)
    layers = "lowerdir=/mnt/template,upperdir=/mnt/disk/upper,workdir=/mnt/disk/work,redirect_dir=on"
    mount("overlay", "/mnt/root", "overlay", NO_ACCESS_TIME, layers)
    if containers:
        # Docker's own overlays cannot lie on another.
        os.makedirs("/mnt/disk/docker", exist_ok=True)
        mount("/mnt/disk/docker", "/mnt/root/var/lib/docker", flags=BIND)
    mount("/dev", "/mnt/root/dev", flags=MOVE)
    os.makedirs(f"/mnt/root{AGENT_DIR}", exist_ok=True)
    libc.call("syscall", _PIVOT_ROOT[os.uname().machine], b"/mnt/root", f"/mnt/root{AGENT_DIR}".encode())
    os.chdir("/")
    libc.call("umount2", f"{AGENT_DIR}/mnt".encode(), 2)
    mount("proc", "/proc", "proc", NO_SETUID | NO_DEVICES)
    mount("sysfs", "/sys", "sysfs", NO_SETUID | NO_DEVICES | READ_ONLY)
    if containers:
        mount("cgroup2", "/sys/fs/cgroup", "cgroup2", NO_SETUID | NO_DEVICES)
    mount("devpts", "/dev/pts", "devpts", NO_SETUID, "gid=5,mode=620,ptmxmode=666")
    mount("tmpfs", "/dev/shm", "tmpfs", NO_SETUID | NO_DEVICES, "size=25%")
    for name, target in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        os.symlink(f"/proc/self/fd{target}", f"/dev/{name}")
    # The kernel's own boot id would be the same in every clone.
    _write(_BOOT_ID, "")
    mount(_BOOT_ID, "/proc/sys/kernel/random/boot_id", flags=BIND)
    _write("/proc/sys/net/ipv4/ping_group_range", "0 65535")
    _write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    os.setsid()


def prepare_for_children(containers: bool) -> None:
    """Sets the umask, the limits and the capabilities that every child inherits."""
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Not even root may unmount the agent or raise its limits, unless it is to make containers.
    if not containers:
        for capability in (_CAP_SYS_ADMIN, _CAP_SYS_RESOURCE):
            libc.call("prctl", _DROP_FROM_BOUNDING_SET, ctypes.c_ulong(capability), 0, 0, 0)


def _write(path: str, text: str) -> None:
    # Unbuffered, which takes half the system calls. Each clone comes here.
    with open(path, "wb", buffering=0) as file:
        file.write(os.fsencode(text))


def _mount_volumes(paths: list[str]) -> None:
    """Mounts the drives that follow a microVM's own three. gVisor mounts its volumes by itself."""
    for letter, path in zip("defghijk", paths, strict=False):
        mount(f"/dev/vd{letter}", path, "erofs", READ_ONLY | NO_SETUID | NO_DEVICES)


def configure(operation: Operation) -> None:
    """Takes the host's settings for this sandbox."""
    settings.template_env = operation.arguments.get("env", {})
    for key in (
        "sudo",
        "max_processes",
        "memory_bytes",
        "saved_output_bytes",
        "time_scale",
        "user",
        "workdir",
    ):
        if key in operation.arguments:
            setattr(settings, key, operation.arguments[key])
    if _has_disk and not settings.connected:
        _mount_volumes(operation.arguments.get("volumes", []))
    # An image may name a directory that it lacks.
    if settings.workdir and not settings.connected:
        os.makedirs(settings.workdir, exist_ok=True)
    operation.finish({})


def settle(operation: Operation) -> None:
    """Prepares for a save, by flushing the disk if there is one and the host asks."""
    if operation.arguments.get("flush") and _has_disk:
        os.sync()
    operation.finish({})


def _name_in_hosts_file(hostname: str) -> None:
    try:
        with open("/etc/hosts", "rb", buffering=0) as file:
            text = os.fsdecode(file.read())
        lines = [line for line in text.splitlines() if not line.startswith("127.0.0.1 sandbox")]
    except FileNotFoundError:
        lines = []
    if not any("localhost" in line.split() for line in lines):
        lines += ["127.0.0.1 localhost", "::1 localhost"]
    # The same address as localhost, so that a server on either name is reached by both, and by its URL.
    _write("/etc/hosts", "\n".join([*lines, f"127.0.0.1 {hostname}\n"]))


def _set_clock(now_ns: int, slew: bool) -> None:
    """Sets the clock. With `slew` it never steps back: a late message would make it look ahead."""
    behind_us = (now_ns - time.time_ns()) // 1000
    if not slew or behind_us > _MAX_SLEW_US:
        time.clock_settime_ns(time.CLOCK_REALTIME, now_ns)
    else:
        libc.call("adjtime", struct.pack("ll", *divmod(max(behind_us, -_MAX_SLEW_US), 1_000_000)), None)


def renew(operation: Operation) -> None:
    """Makes a restored machine differ from its siblings. If that fails, the host discards it."""
    arguments = operation.arguments
    if entropy := arguments.get("entropy"):
        with open("/dev/urandom", "wb") as device:
            fcntl.ioctl(device, _ADD_ENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
            fcntl.ioctl(device, _RESEED)
    if hostname := arguments.get("hostname"):
        socket.sethostname(hostname)
        with suppress(OSError):
            _write("/etc/hostname", f"{hostname}\n")
            _name_in_hosts_file(hostname)
        if entropy:
            with open("/proc/sys/kernel/random/uuid") as fresh:
                _write(_BOOT_ID, fresh.read())
        cells.become_a_copy()
        kernel_events.forget()
    if now_ns := arguments.get("clock_ns"):
        _set_clock(now_ns, arguments.get("slew", False))
    operation.finish({"copied": cells.other_programs()} if hostname and memory.user_code_has_run() else {})
