"""Measures what a hostile tenant costs another tenant, and the daemon."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from vmpool import Client
from vmpool.bench import hostile
from vmpool.bench.figures import Figure, Goal, Series, check, timed_ms
from vmpool.bench.harness import ANSWER, CELL, Harness
from vmpool.client import admin_calls
from vmpool.client.blocking import Transport
from vmpool.client.call import raw
from vmpool.daemon.private import running

_BETWEEN_CELLS_S = 0.005


def hostile_tenant(url: str) -> hostile.Target:
    """Makes a tenant with a sandbox, on the local daemon at `url`."""
    admin = Transport(url)
    token = admin.send(raw("token.create", name=f"hostile-{os.urandom(4).hex()}"))
    tenant = Transport(url, token)
    box = tenant.send(raw("create", key=True))
    address = admin.send(admin_calls.status())["listen"]
    assert address
    for transport in (admin, tenant):
        transport.close()
    return hostile.Target(url.removeprefix("unix://"), address, token, box["id"], box["key"])


def cost_of(pid: int, work: Callable[[], object]) -> tuple[float, float]:
    """Returns the milliseconds of CPU that a process uses during `work`, and its growth in MiB."""

    def cpu_ms() -> float:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e6

    def peak_mib() -> float:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024

    # This sets the peak back to the present size.
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = cpu_ms(), peak_mib()
    work()
    return cpu_ms() - before[0], peak_mib() - before[1]


def neighbour(harness: Harness) -> None:
    """Measures one tenant's cells while another misbehaves on each front in turn, and while it does not."""
    fronts = harness.size(hostile.FRONTS, hostile.FRONTS[2:3])
    quiet, noisy = (
        Series("quiet", "ms", []),
        Series("A cell in a live sandbox, beside a hostile tenant", "ms", []),
    )

    def sample(into: Series) -> None:
        time.sleep(_BETWEEN_CELLS_S)
        into.samples.append(timed_ms(lambda: box.run_code(CELL).value, ANSWER))

    def on_each_front() -> None:
        for front in fronts:
            harness.progress.say(f"{noisy.name}: {front}")
            for _ in range(harness.size(400, 10)):
                sample(quiet)
            with running(
                [sys.executable, "-m", hostile.__name__, json.dumps(vars(target)), front]
            ) as attacker:
                while attacker.poll() is None:
                    sample(noisy)
            check(attacker.returncode, 0)

    with harness.daemon(ready=0, server={"listen": "127.0.0.1:0"}) as daemon:
        target = hostile_tenant(daemon.url)
        with Client(daemon.url, hostile_tenant(daemon.url).token) as client, client.create() as box:
            daemon.settle()
            costs = [
                cost_of(daemon.pid, partial(target.answer_to, front, body))
                for front in fronts
                for body in hostile.refusable(target, front)
            ]
            _, growth_mib = cost_of(daemon.pid, on_each_front)
    cpu_ms, memory_mib = map(list, zip(*costs, strict=True))
    harness.results.figures += [
        Figure(
            noisy, Series("its p99 when quiet", "ms", [quiet.percentile(99)]), [Goal("at most", 3, rank=99)]
        ),
        Figure(Series("The daemon's growth meanwhile", "MiB", [growth_mib]), None, [Goal("under", 100)]),
        Figure(
            Series("The daemon's CPU for a refused request", "ms", cpu_ms), None, [Goal("under", 50, 100)]
        ),
        Figure(
            Series("The daemon's growth for a refused request", "MiB", memory_mib),
            None,
            [Goal("under", 32, 100)],
        ),
    ]
