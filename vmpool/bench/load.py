"""How many sandboxes a second the host gives, and what callers see as they ask for more."""

import asyncio
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvloop

from vmpool import AsyncClient, AtCapacity
from vmpool.bench.bare import bare_runtime
from vmpool.bench.figures import Figure, Goal, LoadStep, Series, check
from vmpool.bench.rig import ANSWER, CELL, Daemon, Rig

_CORES = len(os.sched_getaffinity(0))
_READY, _MAX_WAITING = 16, 32


def _rate(rig: Rig, name: str, work: Callable[[], object], callers: int, seconds: float) -> Series:
    """Runs `work` in a closed loop, and gives the completions a second."""
    began = time.monotonic()

    def caller(_: int) -> int:
        count = 0
        while not count or time.monotonic() < began + seconds:
            check(work(), ANSWER)
            count += 1
            rig.progress.tick(f"{callers} at once")
        return count

    rig.progress.say(name)
    with ThreadPoolExecutor(callers) as threads:
        total = sum(threads.map(caller, range(callers)))
    return Series(name, "/s", [total / (time.monotonic() - began)])


def _our_rate(rig: Rig, seconds: float) -> Series:
    with rig.daemon(ready=0) as daemon:
        callers = rig.size(4, 1) * _CORES
        return _rate(
            rig, "Sustained one-shot runs", lambda: daemon.client.run_code(CELL).value, callers, seconds
        )


def sustained(rig: Rig) -> None:
    bare, seconds = bare_runtime(rig), rig.size(60, 1)

    def restore_run_delete() -> str:
        with bare.restore(rig.source.snapshot) as guest:
            return guest.ask(CELL)

    def bare_rate(callers: int, seconds: float) -> Series:
        return _rate(
            rig,
            f"a bare restore, run and delete loop, {callers} at once",
            restore_run_delete,
            callers,
            seconds,
        )

    ours = _our_rate(rig, seconds)
    trials = () if rig.quick else sorted({max(1, round(_CORES * factor)) for factor in (0.5, 1, 1.5, 2, 4)})
    best = max(trials, key=lambda callers: bare_rate(callers, 8).samples[0], default=_CORES)
    rig.results.figures.append(Figure(ours, bare_rate(best, seconds), [Goal("at least", 0.85)]))


async def _offer(daemon: Daemon, per_s: float, seconds: float) -> LoadStep:
    """Open loop: arrivals keep to their schedule, and latency counts from it."""
    step = LoadStep(per_s, Series(f"{per_s:.1f}/s", "ms", []), 0)
    arrivals = random.Random(0)

    async def call(due: float) -> None:
        # The loop's timers are only good to a millisecond, so the last stretch is waited out awake.
        await asyncio.sleep(due - time.perf_counter() - 0.002)
        while time.perf_counter() < due:
            await asyncio.sleep(0)
        try:
            cell = await client.run_code(CELL)
        except AtCapacity:
            step.refused += 1
        else:
            step.latency.samples.append(1000 * (time.perf_counter() - due))
            check(cell.value, ANSWER)

    async with AsyncClient(daemon.url) as client:
        began = time.perf_counter() + 0.05
        await asyncio.gather(
            *(call(began + arrivals.uniform(0, seconds)) for _ in range(max(1, round(per_s * seconds))))
        )
    return step


def curve(rig: Rig) -> None:
    capacity = _our_rate(rig, rig.size(8, 0)).samples[0]
    with rig.daemon(ready=rig.size(_READY, 2), limits={"max_waiting": _MAX_WAITING}) as daemon:
        for share in rig.size((0.1, 0.25, 0.5, 0.75, 0.9, 1.1, 1.5, 2.5), (0.25, 1.5)):
            rig.progress.say(f"Offering {share * capacity:.1f} runs a second")
            daemon.settle()
            rig.results.curve.append(uvloop.run(_offer(daemon, share * capacity, rig.size(20, 0.5))))
