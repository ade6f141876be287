"""Checks the host's settings that matter between hostile tenants, on any runtime."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vmpool.host.checks import Check, check, read_setting


def for_any_runtime(top: Path = Path("/")) -> Iterator[Check]:
    """Checks SMT, KSM, swap and the CPU's flaws."""
    cpu = top / "sys/devices/system/cpu"
    yield check(
        "smt",
        read_setting(cpu / "smt/active") == "1",
        "Off.",
        "SMT is on, so tenants that share a core can watch each other's timing. Boot with nosmt.",
    )
    yield check(
        "ksm",
        read_setting(top / "sys/kernel/mm/ksm/run") == "1",
        "Off.",
        "KSM is on, so a tenant can tell what is in another's memory. Write 0 to /sys/kernel/mm/ksm/run.",
    )
    yield check(
        "swap",
        read_setting(top / "proc/swaps").splitlines()[1:],
        "Off.",
        "Swap is on, so tenants' data and secrets can reach the disk. Turn it off with `swapoff -a`.",
    )
    open_to = sorted(
        path.name for path in cpu.glob("vulnerabilities/*") if read_setting(path).startswith("Vulnerable")
    )
    yield check(
        "cpu",
        open_to,
        "Linux knows of no flaw that is left open.",
        f"The CPU is open to {', '.join(open_to)}. Update microcode and kernel, and keep mitigations on.",
    )


def own_code() -> list[Path]:
    """Lists what the daemon runs as its own user: the interpreter, its libraries, and vmpool's package."""
    libraries = map(sysconfig.get_path, ("stdlib", "purelib"))
    return [*map(Path, (sys.executable, sys.prefix, *libraries)), Path(__file__).parents[1]]


def writable_by_others(paths: list[Path]) -> set[str]:
    """Returns those of the paths, and of the directories above them, that another user can change."""
    loose = set()
    for path in (part for own in paths for part in (own.resolve(), *own.resolve().parents)):
        with suppress(OSError):
            status = path.stat()
            is_shared = status.st_mode & 0o022 and not status.st_mode & 0o1000
            if is_shared or status.st_uid not in (0, os.geteuid()):
                loose.add(str(path))
    return loose


def only_root_writes(paths: list[Path]) -> Check:
    """Checks ownership: whoever can replace vmpool, a runtime or an image gets root from the daemon."""
    loose = writable_by_others(paths)
    return check(
        "ownership",
        loose,
        "No other user can change vmpool, the runtimes, the images or the state.",
        f"Other users can change {', '.join(sorted(loose))}. Use `chown root:` and `chmod go-w` on each.",
    )
