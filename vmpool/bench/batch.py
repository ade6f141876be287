"""Measures batches of small programs, against the same programs as subprocesses of the host."""

import os
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from vmpool import Program, deadlines
from vmpool.bench import peers
from vmpool.bench.figures import Figure, Goal, check
from vmpool.bench.harness import Daemon, Harness

_CORES = len(os.sched_getaffinity(0))
_SHAPE = '''\
{imports}

def scaled_sums(numbers: {hint}) -> {hint}:
    """Returns the running sums of the numbers, each times {factor}."""
    sums, total = [], 0
    for number in numbers:
        total += number
        sums.append(total * {factor})
    return sums


def check(candidate):
{assertions}


check(scaled_sums)
print({number})
'''


def _program(number: int) -> str:
    """Returns a solution with its tests, as in HumanEval, where about one in seven imports `typing`."""
    chance = random.Random(number)
    factor, cases = chance.randrange(2, 100), [chance.sample(range(100), 8) for _ in range(8)]
    assertions = "\n".join(
        f"    assert candidate({case}) == {[factor * sum(case[: end + 1]) for end in range(len(case))]}"
        for case in cases
    )
    imports, hint = ("import math", "list") if number % 7 else ("from typing import List", "List[int]")
    return _SHAPE.format(imports=imports, hint=hint, factor=factor, assertions=assertions, number=number)


def _ms_each(run: Callable[[list[str]], Iterable[str]], count: int) -> float:
    programs, began = [*map(_program, range(count))], time.perf_counter()
    printed = list(run(programs))
    elapsed_ms = 1000 * (time.perf_counter() - began)
    check(printed, [f"{number}\n" for number in range(count)])
    return elapsed_ms / count


def _on_the_host(programs: list[str]) -> list[str]:
    with ThreadPoolExecutor(_CORES) as threads:
        return list(threads.map(partial(peers.output_of, peers.host_python(), "-c"), programs))


def _in_a_batch(daemon: Daemon, isolation: str, sources: list[str]) -> list[str]:
    programs = (Program(code, timeout_s=10 * deadlines.SCALE) for code in sources)
    concurrency = _CORES if isolation == "process" else None
    printed = [done.stdout for done in daemon.client.run_batch(programs, None, isolation, concurrency)]
    # The pool's refill and the last removals count too.
    daemon.settle()
    return printed


def batch(harness: Harness) -> None:
    """Measures the time for each program of a batch, with each kind of isolation."""
    many, few = harness.size(300 * _CORES, 4), harness.size(20 * _CORES, 2)
    with harness.daemon(ready=_CORES) as daemon:
        in_processes, in_sandboxes = (partial(_in_a_batch, daemon, how) for how in ("process", "sandbox"))
        measures = {
            'A program of a batch, with `"process"`': lambda: _ms_each(in_processes, many),
            'A program of a batch, with `"sandbox"`': lambda: _ms_each(in_sandboxes, few),
            f"host subprocesses, {_CORES} at once": lambda: _ms_each(_on_the_host, many),
        }
        processes, sandboxes, host = harness.sample_in_turn(harness.size(5, 1), measures)
    harness.results.figures += [Figure(processes, host, [Goal("at most", 1.2)]), Figure(sandboxes, host)]
