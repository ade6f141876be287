"""The host's settings that matter between hostile tenants, or for the speed of a restore."""

import errno
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vmpool.runtimes import advisories

Check = tuple[str, str, str | None]
"""Its name, what to say if all is well, and else the problem with its remedy."""
_FICLONE = 0x40049409


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _check(name: str, is_wrong: object, well: str, problem: str) -> Check:
    return name, well, problem if is_wrong else None


def for_any_runtime(top: Path = Path("/")) -> Iterator[Check]:
    cpu = top / "sys/devices/system/cpu"
    yield _check(
        "smt",
        _read(cpu / "smt/active") == "1",
        "Off.",
        "SMT is on, so tenants that share a core can watch each other's timing. Boot with nosmt.",
    )
    yield _check(
        "ksm",
        _read(top / "sys/kernel/mm/ksm/run") == "1",
        "Off.",
        "KSM is on, so a tenant can tell what is in another's memory. Write 0 to /sys/kernel/mm/ksm/run.",
    )
    yield _check(
        "swap",
        _read(top / "proc/swaps").splitlines()[1:],
        "Off.",
        "Swap is on, so tenants' data and secrets can reach the disk. Turn it off with `swapoff -a`.",
    )
    open_to = sorted(
        path.name for path in cpu.glob("vulnerabilities/*") if _read(path).startswith("Vulnerable")
    )
    yield _check(
        "cpu",
        open_to,
        "Linux knows of no flaw that is left open.",
        f"The CPU is open to {', '.join(open_to)}. Update microcode and kernel, and keep mitigations on.",
    )


def for_kvm(release: str, build: str, machine: str, top: Path = Path("/")) -> Iterator[Check]:
    """Checks what matters only to Firecracker. The first three arguments are those fields of `uname`."""
    modules, line = top / "sys/module", _read(top / "proc/cmdline").split()
    linux = tuple(int(number) for number in re.findall(r"[0-9]+", release)[:2])
    if machine == "x86_64":
        nests = any(
            _read(modules / f"kvm_{maker}/parameters/nested") in ("Y", "1") for maker in ("intel", "amd")
        )
        yield "host kernel", f"Linux {release}.", advisories.of_host_kernel(release, build) if nests else None
    yield _check_cgroup_lock(linux, line, top)
    yield _check(
        "restore speed",
        linux >= (6, 18),
        "No slowdown is known for this host kernel.",
        "By Firecracker's own report, a restore takes 20 to 50 ms longer on Linux 6.18 and later. "
        "Ready clones are not affected, so raise min_ready to cover bursts, or use a 6.12 host kernel.",
    )
    yield _check(
        "cgroup speed",
        not (top / "sys/fs/cgroup/cgroup.controllers").exists(),
        "Version 2.",
        "Version 1 of cgroups makes restores slow. Boot with systemd.unified_cgroup_hierarchy=1.",
    )
    yield _check(
        "console",
        any(word.startswith("console=ttyS") for word in line) and not {"quiet", "loglevel=1"} & set(line),
        "The kernel does not log each restore to a serial line.",
        "The kernel logs to a serial console, which slows each restore. Boot with `quiet loglevel=1`.",
    )


def _check_cgroup_lock(linux: tuple[int, ...], command_line: list[str], top: Path) -> Check:
    """Before Linux 6.0 the lock always favoured moves, and the option does not exist.

    Loading kvm with nx_huge_pages=never spares only KVM's own move, and not the jailer's.
    """
    is_quick = (
        linux < (6, 0)
        or "favordynmods" in _read(top / "proc/mounts")
        or "cgroup_favordynmods=true" in command_line
    )
    if (top / "sys/fs/cgroup/cgroup.controllers").exists():
        remedy = "Run `mount -o remount,favordynmods /sys/fs/cgroup`, and again after each boot"
    else:
        remedy = "Boot with cgroup_favordynmods=true"
    return _check(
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
    return "reflinks", f"{state_dir} has them, so a disk's copy shares its blocks.", problem


def only_root_writes(paths: list[Path]) -> Check:
    """Whoever can replace a runtime, an image or a jail's directory gets root from the daemon."""
    loose = set()
    for path in (part for own in paths for part in (own.resolve(), *own.resolve().parents)):
        with suppress(OSError):
            status = path.stat()
            is_shared = status.st_mode & 0o022 and not status.st_mode & 0o1000
            if is_shared or status.st_uid not in (0, os.geteuid()):
                loose.add(str(path))
    return _check(
        "ownership",
        loose,
        "No other user can change the runtimes, the images or the state.",
        f"Other users can change {', '.join(sorted(loose))}. Use `chown root:` and `chmod go-w` on each.",
    )
