"""Checks from the host how a sandbox's runtime process is confined."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from vmpool.host import cgroups


def _shares(process: Path, kind: str) -> bool:
    return os.readlink(process / "ns" / kind) == os.readlink(f"/proc/self/ns/{kind}")


def _unlimited(record: dict[str, Any]) -> list[str]:
    if not record["cgroups"]:
        return ["processes", "memory", "CPU"]
    pids, memory, cpu = map(Path, record["cgroups"])
    is_v2 = cgroups.version() == 2
    files = {
        "processes": pids / "pids.max",
        "memory": memory / ("memory.max" if is_v2 else "memory.limit_in_bytes"),
        "CPU": cpu / ("cpu.max" if is_v2 else "cpu.cfs_quota_us"),
    }

    def holds(file: Path) -> bool:
        with suppress(OSError, ValueError):
            is_member = str(record["pid"]) in file.with_name("cgroup.procs").read_text().split()
            return is_member and 0 < int(file.read_text().split()[0]) < 1 << 60
        return False

    return [name for name, file in files.items() if not holds(file)]


def examine(record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the name of each wall, and what is wrong with it or else an empty string."""
    process = Path(f"/proc/{record['pid']}")
    lines = (line.partition(":") for line in (process / "status").read_text().splitlines())
    status = {name: value.split() for name, _, value in lines}
    yield "The runtime is not root", "it has id 0" if "0" in status["Uid"] + status["Gid"] else ""
    # Those of a user namespace of its own give it nothing on the host.
    has_capabilities = int(status["CapPrm"][0], 16) != 0 and _shares(process, "user")
    yield "It has no capabilities", f"it has {status['CapPrm'][0]}" if has_capabilities else ""
    yield "It is under seccomp", "it has no filter" if status["Seccomp"] != ["2"] else ""
    shared = [kind for kind in ("mnt", "net") if _shares(process, kind)]
    if os.path.exists(process / "root/etc/passwd"):
        shared.append("root directory")
    yield "It has its own namespaces", f"it has the host's {', '.join(shared)}" if shared else ""
    unlimited = _unlimited(record)
    yield "Its cgroup limits it", f"nothing limits its {', '.join(unlimited)}" if unlimited else ""
