"""Formats the results as Markdown, which also reads well on a terminal, and as JSON."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from vmpool.bench.figures import Figure, Goal, LoadStep, Results, Series

RANKS = (50, 95, 99)
_COLUMNS_PER_DECADE = 16
_MOST_STOLEN = 0.1


def _number(value: float) -> str:
    if value >= 100:
        return f"{value:.0f}"
    if value >= 10:
        return f"{value:.1f}"
    return f"{value:.2f}"


def _spread(series: Series) -> str:
    ranks = RANKS if len(series.samples) > 1 and series.unit == "ms" else RANKS[:1]
    return f"{' / '.join(_number(series.percentile(rank)) for rank in ranks)} {series.unit}".replace(
        " /s", "/s"
    )


def _verdict(figure: Figure, goal: Goal) -> tuple[str, str]:
    score, mark = _number(figure.score(goal)), "" if figure.meets(goal) else " **missed**"
    if goal.kind == "under":
        return f"under {goal.bound:g}", mark.strip() or "met"
    rank = f"p{goal.rank} " if len(figure.goals) > 1 else ""
    sign, suffix = "≤" if goal.kind == "at most" else "≥", "x faster" if goal.kind == "faster" else "x"
    return f"{rank}{sign} {goal.bound:g}{suffix}", f"{score}{suffix}{mark}"


def _figure_row(figure: Figure) -> list[str]:
    verdicts = [_verdict(figure, goal) for goal in figure.goals]
    baseline = f"{figure.baseline.name}: {_spread(figure.baseline)}" if figure.baseline else ""
    goals, scores = (", ".join(verdict[side] for verdict in verdicts) for side in (0, 1))
    return [figure.ours.name, str(len(figure.ours.samples)), _spread(figure.ours), baseline, goals, scores]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _text_plot(curve: list[LoadStep]) -> str:
    def column(ms: float) -> int:
        return max(0, round(_COLUMNS_PER_DECADE * math.log10(ms)))

    decades = 1 + max(column(step.latency.percentile(99)) for step in curve) // _COLUMNS_PER_DECADE
    labels = (f"{10**power} ms" if power < 3 else f"{10 ** (power - 3)} s" for power in range(decades + 1))
    lines = ["offered  " + "".join(label.ljust(_COLUMNS_PER_DECADE) for label in labels).rstrip()]
    for step in curve:
        row = list(("." + " " * (_COLUMNS_PER_DECADE - 1)) * decades + ".")
        p50, p95, p99 = (column(step.latency.percentile(rank)) for rank in RANKS)
        row[p50 : p99 + 1] = "o" + "=" * (p95 - p50) + "-" * (p99 - p95)
        lines.append(f"{step.latency.name:>7}  {''.join(row)}")
    return "\n".join(["```", *lines, "         o p50   = up to p95   - up to p99", "```"])


def stolen_time(stat_before: str, stat_after: str) -> str:
    """Words how much CPU time a hypervisor gave to others, between two readings of /proc/stat."""
    before, after = (map(int, stat.split()[1:9]) for stat in (stat_before, stat_after))
    user, nice, system, _, _, irq, softirq, stolen = (b - a for a, b in zip(before, after, strict=True))
    share = stolen / max(1, user + nice + system + irq + softirq + stolen)
    warning = ". That is too much to trust even the ratios" if share > _MOST_STOLEN else ""
    return f"{share:.0%} of the CPU time that this host wanted went to other virtual machines{warning}"


def as_markdown(results: Results) -> str:
    """Returns the report's text."""
    parts = ["\n".join(f"- {name}: {value}" for name, value in results.machine.items())]
    if results.figures:
        header = ("Measure", "n", "vmpool (p50 / p95 / p99)", "Baseline", "Goal", "Result")
        parts.append(_table(header, map(_figure_row, results.figures)))
    if results.curve:
        rows = (
            (step.latency.name, str(len(step.latency.samples)), str(step.refused), _spread(step.latency))
            for step in results.curve
        )
        parts += [
            _text_plot(results.curve),
            _table(("Offered", "Served", "Refused", "p50 / p95 / p99"), rows),
        ]
    if results.payloads:
        columns = [series.name for series in next(iter(results.payloads.values()))]
        parts.append(
            _table(
                ("Payload", *columns), ([name, *map(_spread, row)] for name, row in results.payloads.items())
            )
        )
    parts += [f"Left out. {reason}" for reason in dict.fromkeys(results.skipped)]
    return "\n\n".join(parts) + "\n"


def as_json(results: Results) -> dict[str, Any]:
    """Returns the results with their percentiles, and each goal's score."""

    def with_percentiles(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(fields)
        if "samples" in record:
            record |= {f"p{rank}": Series(**dict(fields)).percentile(rank) for rank in RANKS}
        return record

    document = asdict(results, dict_factory=with_percentiles)
    for figure, record in zip(results.figures, document["figures"], strict=True):
        for goal, entry in zip(figure.goals, record["goals"], strict=True):
            entry |= {"score": figure.score(goal), "met": figure.meets(goal)}
    return {"version": 1, **document}
