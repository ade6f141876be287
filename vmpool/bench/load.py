"""Measures how many sandboxes a second the host gives, and what callers see as they ask for more."""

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
from vmpool.bench.harness import ANSWER, CELL, Daemon, Harness

_CORES = len(os.sched_getaffinity(0))
_READY, _MAX_WAITING = 16, 32


def _closed_loop(harness: Harness, work: Callable[[], object], callers: int, seconds: float) -> int:
    """Has each caller repeat `work` for a time, and returns the number of completions."""
    began = time.monotonic()

    def caller(_: int) -> int:
        count = 0
        while not count or time.monotonic() < began + seconds:
            check(work(), ANSWER)
            count += 1
            harness.progress.tick(f"{callers} at once")
        return count

    with ThreadPoolExecutor(callers) as threads:
        return sum(threads.map(caller, range(callers)))


def _rate(loop: Callable[[], int]) -> float:
    began = time.monotonic()
    return loop() / (time.monotonic() - began)


def _our_loop(harness: Harness, daemon: Daemon, seconds: float) -> int:
    count = _closed_loop(
        harness, lambda: daemon.client.run_code(CELL).value, harness.size(4, 1) * _CORES, seconds
    )
    # The last removals count too, as they do in the bare loop.
    daemon.settle()
    return count


def sustained(harness: Harness) -> None:
    """Measures one-shot runs a second, against a bare loop at its best concurrency."""
    bare, seconds = bare_runtime(harness), harness.size(12, 1)

    def restore_run_delete() -> str:
        with bare.restore(harness.source.snapshot) as guest:
            return guest.ask(CELL)

    def bare_rate(callers: int, seconds: float) -> float:
        return _rate(lambda: _closed_loop(harness, restore_run_delete, callers, seconds))

    with harness.daemon(ready=0) as daemon:
        factors = harness.size((0.5, 1, 1.5, 2, 4), ())
        trials = sorted({max(1, round(_CORES * factor)) for factor in factors})
        best = max(trials, key=lambda callers: bare_rate(callers, 8), default=_CORES)
        measures = {
            "Sustained one-shot runs": lambda: _rate(lambda: _our_loop(harness, daemon, seconds)),
            f"a bare restore, run and delete loop, {best} at once": lambda: bare_rate(best, seconds),
        }
        ours, baseline = harness.sample_in_turn(harness.size(7, 1), measures, "/s")
    harness.results.figures.append(Figure(ours, baseline, [Goal("at least", 1.2)]))


async def _offer(daemon: Daemon, per_s: float, seconds: float) -> LoadStep:
    """Offers load in an open loop: arrivals keep to their schedule, and latency counts from it."""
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


def curve(harness: Harness) -> None:
    """Measures latency and refusals at offered rates below and above capacity."""
    with harness.daemon(ready=0) as daemon:
        capacity = _rate(lambda: _our_loop(harness, daemon, harness.size(8, 0)))
    with harness.daemon(ready=harness.size(_READY, 2), limits={"max_waiting": _MAX_WAITING}) as daemon:
        for share in harness.size((0.1, 0.25, 0.5, 0.75, 0.9, 1.1, 1.5, 2.5), (0.25, 1.5)):
            harness.progress.say(f"Offering {share * capacity:.1f} runs a second")
            daemon.settle()
            harness.results.curve.append(uvloop.run(_offer(daemon, share * capacity, harness.size(20, 0.5))))
