"""Gives every measure daemons of its own, and ways to take samples."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from vmpool import deadlines
from vmpool.bench.figures import Results, Series
from vmpool.config import Config, PoolConfig
from vmpool.daemon.private import PrivateDaemon, private_daemon
from vmpool.errors import HostError
from vmpool.host.cgroups import Cgroup
from vmpool.images.cache import Progress
from vmpool.pool.template import TemplateRestorer

T = TypeVar("T")

CELL, ANSWER = "6 * 7", "42"
_FILL_S = 300 * deadlines.SCALE


class Daemon(PrivateDaemon):
    """Adds to a private daemon what the measures need."""

    def settle(self, idle_s: float = 0) -> None:
        """Waits until the pools are full and no machine is on its way in or out."""
        give_up = time.monotonic() + _FILL_S
        while not all(pool["settled"] for pool in self.client.status()["pools"].values()):
            if time.monotonic() > give_up:
                raise HostError(f"The benchmark's pool did not fill. {(self.home / 'log').read_text()}")
            time.sleep(0.05 * deadlines.SCALE)
        time.sleep(idle_s)

    def machine_pids(self) -> list[list[int]]:
        """Returns the processes of each machine."""
        records = (json.loads(file.read_text()) for file in self.home.glob("machines/*/machine.json"))
        return [Cgroup(record["cgroups"]).members() for record in records]


class Harness:
    """Holds a run's settings and results, and starts its daemons."""

    def __init__(self, config: Config, pool: PoolConfig, home: Path, quick: bool, progress: Progress) -> None:
        self.config = config
        self.home = home
        self.quick = quick
        self.progress = progress
        self.source = TemplateRestorer(config, pool, home)
        self.pool = pool.model_copy(update={"runtime": self.source.runtime.name})
        self.results = Results({})

    def size(self, full: T, quick: T) -> T:
        """Picks the value for a full run or for a quick one."""
        return quick if self.quick else full

    def sample(self, name: str, count: int, measure_ms: Callable[[], float]) -> Series:
        """Takes `count` samples of one measure."""
        return self.sample_in_turn(count, {name: measure_ms})[0]

    def sample_in_turn(
        self, count: int, measures: Mapping[str, Callable[[], float]], unit: str = "ms"
    ) -> list[Series]:
        """Samples the measures in turn, so that a host whose speed drifts favours none of them."""
        found = [Series(name, unit, []) for name in measures]
        self.progress.say("; ".join(measures))
        for number in range(count):
            for series in found:
                series.samples.append(measures[series.name]())
            medians = ", ".join(f"{series.percentile(50):.2f}" for series in found)
            self.progress.tick(f"{number + 1} of {count}: {medians} {unit}")
        return found

    @contextmanager
    def daemon(
        self,
        ready: int,
        pools: Mapping[str, Mapping[str, Any]] | None = None,
        beside: str = "",
        **sections: Any,
    ) -> Iterator[Daemon]:
        """Runs pools that differ from the harness's as `pools` says, each with `ready` clones and no more.

        One that is `beside` has a state of its own under that name, so that several can run.
        """
        (home := self.home / beside).mkdir(exist_ok=True)
        pool = self.pool.model_dump() | {"min_ready": ready, "max_ready": ready}
        limits = {
            "max_sandboxes": 1000,
            "overcommit": 1000,
            "timeout_s": 60 * deadlines.SCALE,
            **sections.pop("limits", {}),
        }
        settings = {
            "pools": {name: {**pool, **changes} for name, changes in (pools or {"python": {}}).items()},
            "limits": limits,
            **self.config.model_dump(include={"firecracker", "gvisor"}),
            **sections,
        }
        with private_daemon(home, settings) as started:
            daemon = Daemon(**vars(started))
            daemon.settle()
            yield daemon
