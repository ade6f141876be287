"""Samples how much CPU a machine has had, and how long it has waited for more."""

import time
from contextlib import suppress
from typing import NamedTuple

from vmpool.host import process
from vmpool.runtimes.machine import Machine


class CpuSample(NamedTuple):
    """Holds a machine's totals up to one moment."""

    at: float
    used_s: float
    waits_s: dict[int, float]
    """By thread."""

    @classmethod
    def of(cls, machine: Machine) -> "CpuSample":
        """Takes a sample, and blocks."""
        waits_s: dict[int, float] = {}
        with suppress(OSError):
            for pid in machine.cgroup.members():
                waits_s |= process.cpu_waits_s(pid)
        return cls(time.monotonic(), machine.usage()[1], waits_s)

    def waits_since(self, before: "CpuSample") -> list[float]:
        """Returns how long each thread has waited since an earlier sample."""
        return [total_s - before.waits_s.get(thread, 0) for thread, total_s in self.waits_s.items()]
