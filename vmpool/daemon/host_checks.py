"""The host's settings that matter between hostile tenants, or for the speed of a restore."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vmpool.runtimes import advisories

Check = tuple[str, str, str | None]
"""Its name, what to say if all is well, and else the problem with its remedy."""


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
    if machine != "x86_64":
        return
    modules, line = top / "sys/module", _read(top / "proc/cmdline").split()
    nests = any(_read(modules / f"kvm_{maker}/parameters/nested") in ("Y", "1") for maker in ("intel", "amd"))
    yield "host kernel", f"Linux {release}.", advisories.of_host_kernel(release, build) if nests else None
    is_quick = (
        "favordynmods" in _read(top / "proc/mounts")
        or "cgroup_favordynmods=true" in line
        or _read(modules / "kvm/parameters/nx_huge_pages") == "never"
    )
    is_immune = _read(top / "sys/devices/system/cpu/vulnerabilities/itlb_multihit") == "Not affected"
    remedy = (
        "Load kvm with nx_huge_pages=never"
        if is_immune
        else "Run `mount -o remount,favordynmods /sys/fs/cgroup`"
    )
    yield _check(
        "kvm speed",
        not is_quick,
        "Making a VM does not wait for cgroups.",
        f"Since Linux 6.1, making a VM can wait many milliseconds for a cgroup lock. {remedy}.",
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
