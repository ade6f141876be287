"""Turns a plotly figure into a display. plotly draws in a browser, and a sandbox has none."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from guest_agent.layout import PLOTLY_PART

_MAX_DESCRIBED = 12


def bundle_of(figure: Any, with_picture: bool) -> dict[str, Any]:
    """Returns the figure's data and a description. `with_picture` adds a sketch, if one can be made."""
    bundle = {"text/plain": describe(figure), PLOTLY_PART: figure.to_json()}
    if with_picture:
        with suppress(Exception):
            bundle["image/png"] = _sketch(figure)
            bundle["text/plain"] += "\nThe picture is a sketch of its data. write_html() keeps its real look."
    return bundle


def describe(figure: Any) -> str:
    """Says in words what a figure shows."""
    title = figure.layout.title.text
    lines = [f"A plotly figure titled {title!r}, with:" if title else "A plotly figure, with:"]
    for trace in figure.data[:_MAX_DESCRIBED]:
        columns = {name: trace[name] for name in ("x", "y", "z", "labels", "values") if name in trace}
        facts = [f"{name}: {_summary(values)}" for name, values in columns.items() if values is not None]
        lines.append(f"- {trace.type} {trace.name or ''}".rstrip() + f" ({'; '.join(facts)})")
    if len(figure.data) > _MAX_DESCRIBED:
        lines.append(f"- {len(figure.data) - _MAX_DESCRIBED} more traces")
    return "\n".join(lines)


def _summary(values: Any) -> str:
    first = ", ".join(str(value)[:40] for value in values[:5])
    return f"{first}, ... ({len(values)} values)" if len(values) > 5 else first


def _sketch(figure: Any) -> bytes:
    """Draws the usual kinds of trace with matplotlib. It raises for any figure that it would misrepresent."""
    from matplotlib.figure import Figure

    axes = Figure().subplots()
    bars = [trace for trace in figure.data if trace.type == "bar"]
    for trace in figure.data:
        if "xaxis" in trace and (trace.xaxis or "x", trace.yaxis or "y") != ("x", "y"):
            raise ValueError("subplots")
        if trace.type != "bar":
            _DRAWERS[trace.type](axes, trace)
    if bars:
        _draw_bars(axes, bars, is_stacked=figure.layout.barmode in ("stack", "relative"))
    layout = figure.layout
    axes.set(title=layout.title.text, xlabel=layout.xaxis.title.text, ylabel=layout.yaxis.title.text)
    axes.set(**{f"{name}scale": "log" for name in "xy" if layout[f"{name}axis"].type == "log"})
    if len(figure.data) > 1 and axes.get_legend_handles_labels()[0]:
        axes.legend()
    png = io.BytesIO()
    axes.figure.savefig(png, format="png", bbox_inches="tight")
    return png.getvalue()


def _points(trace: Any) -> list[tuple[Any, Any]]:
    return list(zip(range(len(trace.y)) if trace.x is None else trace.x, trace.y))


def _draw_bars(axes: Any, traces: list[Any], is_stacked: bool) -> None:
    import pandas

    is_horizontal = traces[0].orientation == "h"
    rows = [
        (*(point[::-1] if is_horizontal else point), trace.name or f"trace {number}")
        for number, trace in enumerate(traces)
        for point in _points(trace)
    ]
    table = pandas.DataFrame(rows).pivot_table(values=1, index=0, columns=2, aggfunc="sum", sort=False)
    table.plot(ax=axes, kind="barh" if is_horizontal else "bar", stacked=is_stacked, legend=False)


def _draw_scatter(axes: Any, trace: Any) -> None:
    mode = trace.mode or "lines+markers"
    style = ("o" if "markers" in mode else "") + ("-" if "lines" in mode else "")
    axes.plot(*zip(*_points(trace)), style, markersize=4, label=trace.name)


def _draw_histogram(axes: Any, trace: Any) -> None:
    if trace.y is not None or trace.histnorm:
        raise ValueError("not a plain count")
    axes.hist(trace.x, bins=trace.nbinsx or 10, alpha=0.7, label=trace.name)


def _draw_pie(axes: Any, trace: Any) -> None:
    import pandas

    shares = pandas.Series(1 if trace.values is None else trace.values, index=trace.labels)
    shares.groupby(level=0).sum().plot.pie(ax=axes, autopct="%.1f%%")


_DRAWERS: dict[str, Callable[[Any, Any], object]] = {
    "scatter": _draw_scatter,
    "scattergl": _draw_scatter,
    "histogram": _draw_histogram,
    "pie": _draw_pie,
    "heatmap": lambda axes, trace: axes.figure.colorbar(axes.pcolormesh(trace.z)),
}
