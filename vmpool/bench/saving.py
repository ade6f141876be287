"""Measures forks, pauses and resumes, against the runtime's own operations."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from vmpool import Sandbox
from vmpool.bench.bare import bare_runtime
from vmpool.bench.figures import Figure, Goal, check, timed_ms
from vmpool.bench.harness import ANSWER, CELL, Harness
from vmpool.host.files import flush_files

_SETTLE_S = 0.2


def saving(harness: Harness) -> None:
    """Measures a fork, a pause and a resume against bare ones, and many forks against one."""
    bare, many = bare_runtime(harness), harness.size(10, 2)

    def settled(measure_ms: Callable[[], float]) -> Callable[[], float]:
        def measure() -> float:
            daemon.settle(_SETTLE_S)
            return measure_ms()

        return measure

    def fork_ms(count: int) -> float:
        children: list[Sandbox] = []

        def fork() -> set[str | None]:
            children.extend(box.fork(count))
            return {child.run_code(CELL).value for child in children}

        elapsed_ms = timed_ms(fork, {ANSWER})
        for child in children:
            child.kill()
        return elapsed_ms

    def bare_fork_ms() -> float:
        def fork() -> str:
            bare.save(parent, Path(snapshot), resume=True)
            return made.enter_context(bare.restore(Path(snapshot))).ask(CELL)

        with tempfile.TemporaryDirectory(dir=harness.home) as snapshot, ExitStack() as made:
            parent = made.enter_context(bare.restore(harness.source.snapshot))
            check(parent.ask(CELL), ANSWER)
            return timed_ms(fork, ANSWER)

    def bare_pause_ms() -> float:
        def pause() -> None:
            bare.save(guest, paused, resume=False)
            flush_files(paused)
            guest.close()

        paused.mkdir()
        with bare.restore(harness.source.snapshot) as guest:
            check(guest.ask(CELL), ANSWER)
            return timed_ms(pause, None)

    def bare_resume_ms() -> float:
        with ExitStack() as made:
            made.callback(shutil.rmtree, paused)
            return timed_ms(lambda: made.enter_context(bare.restore(paused)).ask(CELL), ANSWER)

    paused = harness.home / "paused"
    with harness.daemon(ready=0) as daemon, daemon.client.create() as box:
        # The first save also keeps the images.
        box.pause()
        check(box.run_code(CELL).value, ANSWER)
        measures = {
            "One fork + its first cell": lambda: fork_ms(1),
            "a bare save and restore + first cell": bare_fork_ms,
            f"{many} forks + a cell in each": lambda: fork_ms(many),
            "Pause": lambda: timed_ms(box.pause, None),
            "a bare save, flush and kill": bare_pause_ms,
            "Resume + first cell": lambda: timed_ms(lambda: box.run_code(CELL).value, ANSWER),
            f"{bare.restore_name} + first cell": bare_resume_ms,
        }
        found = harness.sample_in_turn(
            harness.size(15, 1), {name: settled(each) for name, each in measures.items()}
        )
    one, bare_fork, several, pause, bare_pause, resume, bare_resume = found
    pairs = ((one, bare_fork), (pause, bare_pause), (resume, bare_resume))
    harness.results.figures += [Figure(*pair, [Goal("at most", 1.3)]) for pair in pairs]
    harness.results.figures.append(Figure(several, one, [Goal("at most", 6)]))
