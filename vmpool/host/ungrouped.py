"""Replaces a machine's cgroup where there is none. It limits nothing, and finds processes by a mark."""

import os
import signal
import time
from contextlib import suppress

from vmpool import deadlines
from vmpool.host import process
from vmpool.host.cgroups import Limits, MemoryUse


class Ungrouped:
    """Offers the methods of `Cgroup`, which describes them, for a machine that has no group."""

    name = ""
    memory_limit_file = None

    def __init__(self, mark: str) -> None:
        self.procs_files: list[str] = []
        self._mark = os.fsencode(mark)

    def create(self, limits: Limits) -> None:
        pass

    def limit_memory(self, memory_mib: int) -> None:
        pass

    def lower_memory_limit(self, memory_mib: int) -> int:
        return memory_mib

    def memory_use(self) -> MemoryUse:
        return MemoryUse()

    def yield_cpu(self, yielding: bool) -> None:
        pass

    def ran_out_of_memory(self) -> bool:
        return False

    def ran_out_of_tasks(self) -> bool:
        return False

    def members(self) -> list[int]:
        """Returns this user's processes that have the mark as an argument. Their children die with them."""
        found = []
        for name in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if self._mark in process.arguments_of(int(name)):
                    os.kill(int(name), 0)
                    found.append(int(name))
        return found

    def memory_bytes(self) -> int:
        return sum(map(process.resident_bytes, self.members()))

    def remove(self) -> None:
        give_up = time.monotonic() + deadlines.TEARDOWN_S
        while members := self.members():
            if time.monotonic() > give_up:
                raise TimeoutError(f"The processes {members} do not end")
            for pid in members:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)
