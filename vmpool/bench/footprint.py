"""Measures what ready sandboxes cost while they wait, and whether a large pool slows a claim."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from vmpool.bench.bare import bare_runtime
from vmpool.bench.figures import Figure, Goal, Series
from vmpool.bench.harness import Harness
from vmpool.bench.latency import one_shot_ms


def cpu_s(pids: list[int]) -> float:
    """Returns the seconds of CPU that these processes have used."""
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(row[11]) + int(row[12]) for row in fields) / os.sysconf("SC_CLK_TCK")


def _memory_mib(pids: list[int], kind: str) -> float:
    total_kib = 0
    for pid in pids:
        with suppress(ProcessLookupError):
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            total_kib += sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:"))
    return total_kib / 1024


def idle(harness: Harness) -> None:
    """Measures the CPU and the memory of ready sandboxes that wait."""
    count, seconds = harness.size(50, 3), harness.size(20, 0.5)
    harness.progress.say(f"Watching {count} ready sandboxes")
    with harness.daemon(ready=count) as daemon:
        machines = daemon.machine_pids()
        pids = [daemon.pid, *(pid for machine in machines for pid in machine)]
        before = cpu_s(pids)
        time.sleep(seconds)
        cpu = Series(
            f"{count} ready sandboxes and the daemon, idle",
            "% of a core",
            [100 * (cpu_s(pids) - before) / seconds],
        )
        # The smallest is the machine that is prepared and not yet restored.
        ours = Series(
            "PSS of a ready sandbox",
            "MiB",
            sorted(_memory_mib(machine, "Pss") for machine in machines)[-count:],
        )
    bare, snapshot, guests = bare_runtime(harness), harness.home / "for-memory", []
    snapshot.mkdir()
    bare.snapshot_relay(snapshot)
    with ExitStack() as made:
        for _ in range(count):
            guests.append(made.enter_context(bare.restore(snapshot)))
            guests[-1].ping()
            # Some runsc versions spin while idle, and so many would starve the next restore.
            guests[-1].cgroup.signal(signal.SIGSTOP)
        baseline = Series(
            "a bare restored Python", "MiB", [_memory_mib(guest.cgroup.members(), "Pss") for guest in guests]
        )
    harness.results.figures += [
        Figure(cpu, None, [Goal("under", 5)]),
        Figure(ours, baseline, [Goal("at most", 2)]),
    ]


def scale(harness: Harness) -> None:
    """Measures a claim from a large pool against a small one, and the daemon's memory."""

    def measure(ready: int, count: int) -> tuple[Series, float]:
        harness.progress.say(f"Filling a pool of {ready}")
        with harness.daemon(ready=ready) as daemon:
            claims = harness.sample(
                f"Create + first cell with {ready} ready", count, lambda: one_shot_ms(daemon, 0.2)
            )
            for _ in range(ready):
                daemon.client.create()
            return claims, _memory_mib([daemon.pid], "Rss")

    few, many = harness.size((20, 200), (1, 3))
    small, _ = measure(few, harness.size(25, 1))
    large, memory_mib = measure(many, harness.size(50, 1))
    if not harness.quick:
        # Half before and half after, so that a host whose speed drifts favours neither.
        small.samples += measure(few, 25)[0].samples
    memory = Series(f"The daemon's RSS with {many} sandboxes", "MiB", [memory_mib])
    harness.results.figures += [
        Figure(large, small, [Goal("at most", 1.2)]),
        Figure(memory, None, [Goal("under", 150)]),
    ]
