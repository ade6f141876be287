"""Checks the host's settings that matter to KVM: its known holes, and the speed of a restore."""

import errno
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vmpool.host.checks import Check, check, read_setting

_FICLONE = 0x40049409
# The first release of each series in which a guest that may nest cannot escape from KVM on x86.
_KVM_FIXED = {(6, 1): 177, (6, 6): 144, (6, 12): 95, (6, 18): 38, (7, 1): 3}


def for_kvm(release: str, build: str, machine: str, top: Path = Path("/")) -> Iterator[Check]:
    """Checks what matters only to Firecracker. The first three arguments are those fields of `uname`."""
    modules, line = top / "sys/module", read_setting(top / "proc/cmdline").split()
    linux = tuple(int(number) for number in re.findall(r"[0-9]+", release)[:2])
    if machine == "x86_64":
        nests = any(
            read_setting(modules / f"kvm_{maker}/parameters/nested") in ("Y", "1")
            for maker in ("intel", "amd")
        )
        yield Check("host kernel", f"Linux {release}.", kernel_advisory(release, build) if nests else None)
    yield _check_cgroup_lock(linux, line, top)
    yield check(
        "restore speed",
        linux >= (6, 18),
        "No slowdown is known for this host kernel.",
        "By Firecracker's own report, a restore takes 20 to 50 ms longer on Linux 6.18 and later. "
        "Ready clones are not affected, so raise min_ready to cover bursts, or use a 6.12 host kernel.",
    )
    yield check(
        "cgroup speed",
        not (top / "sys/fs/cgroup/cgroup.controllers").exists(),
        "Version 2.",
        "Version 1 of cgroups makes restores slow. Boot with systemd.unified_cgroup_hierarchy=1.",
    )
    yield check(
        "console",
        any(word.startswith("console=ttyS") for word in line) and not {"quiet", "loglevel=1"} & set(line),
        "The kernel does not log each restore to a serial line.",
        "The kernel logs to a serial console, which slows each restore. Boot with `quiet loglevel=1`.",
    )


def _check_cgroup_lock(linux: tuple[int, ...], command_line: list[str], top: Path) -> Check:
    """Checks that a move into a cgroup does not wait for the kernel's lock.

    Before Linux 6.0 the lock always favoured moves, and the option does not exist.
    Loading kvm with nx_huge_pages=never spares only KVM's own move, and not the jailer's.
    """
    is_quick = (
        linux < (6, 0)
        or "favordynmods" in read_setting(top / "proc/mounts")
        or "cgroup_favordynmods=true" in command_line
    )
    if (top / "sys/fs/cgroup/cgroup.controllers").exists():
        remedy = "Run `mount -o remount,favordynmods /sys/fs/cgroup`, and again after each boot"
    else:
        remedy = "Boot with cgroup_favordynmods=true"
    return check(
        "kvm speed",
        not is_quick,
        "Starting a microVM does not wait for the cgroup lock.",
        f"Each start of a microVM can wait many milliseconds to move into its cgroup. {remedy}.",
    )


def reflinks(state_dir: Path) -> Check:
    """Tries a reflink between two files that have no name, so that nothing is left behind."""
    existing = next(path for path in (state_dir, *state_dir.parents) if os.path.exists(path))
    problem = None
    try:
        with tempfile.TemporaryFile(dir=existing) as source, tempfile.TemporaryFile(dir=existing) as target:
            fcntl.ioctl(target, _FICLONE, source.fileno())
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL, errno.EXDEV):
            problem = (
                f"{state_dir} has no reflinks, so each clone, fork and save copies a microVM's disk. "
                "Put it on XFS or Btrfs."
            )
        else:
            problem = f"Cannot try a reflink in {existing}: {error.strerror}. Run this as the daemon's user."
    return Check("reflinks", f"{state_dir} has them, so a disk's copy shares its blocks.", problem)


def kernel_advisory(release: str, build: str) -> str | None:
    """Warns of a host kernel with a known escape from KVM.

    It takes those fields of `uname`. Debian gives the upstream version only in the second.
    """
    match = re.search(r"Debian (\d+)\.(\d+)\.(\d+)", build) or re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", release)
    if not match:
        return None
    major, minor, patch = (int(number or 0) for number in match.groups())
    fixed = _KVM_FIXED.get((major, minor))
    if (major, minor) > max(_KVM_FIXED) or (fixed and patch >= fixed):
        return None
    target = f"{major}.{minor}.{fixed} or later" if fixed else "a current long-term release"
    return (
        f"Linux {major}.{minor}.{patch} lets a guest that may nest escape from KVM (CVE-2026-53359), "
        f"unless its vendor has added the fix. Upgrade to {target} and reboot, "
        "or load kvm_intel or kvm_amd with nested=0."
    )
