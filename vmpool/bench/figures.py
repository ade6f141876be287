"""Holds samples, and the ratios that they must reach."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from vmpool.errors import HostError
from vmpool.text import printable


@dataclass
class Series:
    """Holds the samples of one measure."""

    name: str
    unit: str
    samples: list[float]

    def percentile(self, rank: int) -> float:
        """Returns a percentile by nearest rank, so it is always a value that was measured."""
        return sorted(self.samples)[math.ceil(len(self.samples) * rank / 100) - 1]


@dataclass(frozen=True)
class Goal:
    """Compares one of our percentiles with the baseline's median."""

    kind: Literal["at most", "at least", "faster", "under"]
    bound: float
    rank: int = 50


@dataclass
class Figure:
    """Pairs a measure with its baseline and its goals."""

    ours: Series
    baseline: Series | None
    goals: list[Goal] = field(default_factory=list)

    def score(self, goal: Goal) -> float:
        """Returns what a goal bounds: a ratio to the baseline, or for `under` the value itself."""
        ours = self.ours.percentile(goal.rank)
        if goal.kind == "under":
            return ours
        assert self.baseline
        ratio = ours / self.baseline.percentile(50)
        return 1 / ratio if goal.kind == "faster" else ratio

    def meets(self, goal: Goal) -> bool:
        """Tells whether the score is within the goal's bound."""
        score = self.score(goal)
        return score >= goal.bound if goal.kind in ("at least", "faster") else score <= goal.bound


@dataclass
class LoadStep:
    """Holds the latencies and the refusals at one offered rate."""

    offered_per_s: float
    latency: Series
    refused: int


@dataclass
class Results:
    """Collects all that a run has found."""

    machine: dict[str, str]
    figures: list[Figure] = field(default_factory=list)
    curve: list[LoadStep] = field(default_factory=list)
    payloads: dict[str, list[Series]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)


def check(answer: object, expected: object) -> None:
    """Raises unless an answer is the expected one."""
    if answer != expected:
        raise HostError(f"The benchmark got {printable(repr(answer), 300)} where {expected!r} was right.")


def timed_ms(work: Callable[[], object], expected: object) -> float:
    """Times `work`, and checks its answer."""
    began = time.perf_counter()
    answer = work()
    elapsed_ms = 1000 * (time.perf_counter() - began)
    check(answer, expected)
    return elapsed_ms
