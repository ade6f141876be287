"""Measures what the monitor and the audit log cost."""

from contextlib import ExitStack
from functools import partial

from vmpool.bench.figures import Figure, Goal, timed_ms
from vmpool.bench.harness import Daemon, Harness
from vmpool.bench.latency import IDLE_S, one_shot_ms
from vmpool.bench.payloads import PANDAS_JOB

_OFF = "the same with monitor and audit off"


def watching(harness: Harness) -> None:
    """Measures a first cell and a pandas job, with both on and with both off."""

    def cell_ms(daemon: Daemon) -> float:
        for other in (on, off):
            other.settle()
        return one_shot_ms(daemon, IDLE_S)

    def job_ms(daemon: Daemon) -> float:
        for other in (on, off):
            other.settle()
        return timed_ms(lambda: daemon.client.run_code(PANDAS_JOB[0]).stdout, PANDAS_JOB[1])

    with ExitStack() as opened:
        # Importing pandas opens many files, which is what costs the monitor most.
        pools = {"python": {"preload": False}}
        on = opened.enter_context(harness.daemon(2, pools))
        off = opened.enter_context(
            harness.daemon(2, pools, beside="unwatched", monitor={"enabled": False}, audit={"enabled": False})
        )
        for name, measure, count, bound in (
            ("Create + first cell, watched", cell_ms, 50, 1.15),
            ("The pandas job, watched", job_ms, 80, 1.1),
        ):
            ours, bare = harness.sample_in_turn(
                harness.size(count, 1), {name: partial(measure, on), _OFF: partial(measure, off)}
            )
            harness.results.figures.append(Figure(ours, bare, [Goal("at most", bound)]))
