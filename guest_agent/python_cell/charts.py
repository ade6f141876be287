"""Reads the data back out of a matplotlib figure, in the shape that E2B's SDKs know."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from guest_agent.layout import MAX_VALUES

Chart = dict[str, Any]

_UNIT = re.compile(r"\s\(([^()]*)\)\s*$|\[([^\]]*)\]")
_BOX_FIELDS = {
    "min": "whislo",
    "first_quartile": "q1",
    "median": "med",
    "third_quartile": "q3",
    "max": "whishi",
}


def remember_boxes(axes_type: Any) -> None:
    """Makes axes record the statistics of each box plot, which is drawn only as loose lines."""
    plain_bxp = axes_type.bxp

    @functools.wraps(plain_bxp)
    def bxp(axes: Any, bxpstats: Any, *arguments: Any, **options: Any) -> Any:
        drawn = plain_bxp(axes, bxpstats, *arguments, **options)
        vars(axes).setdefault("_vmpool_boxes", []).extend(zip(bxpstats, drawn["medians"]))
        return drawn

    axes_type.bxp = bxp


def chart_of(figure: Any) -> Chart:
    """Returns a figure's chart, or a `superchart` if it has several."""
    charts = [_chart(axes) for axes in figure.get_axes() if axes.get_label() != "<colorbar>"]
    if len(charts) == 1:
        return charts[0]
    title = figure._suptitle.get_text() if figure._suptitle else None
    return {"type": "superchart" if charts else "unknown", "title": title, "elements": charts}


def _of_kind(artists: Any, kind: str) -> list[Any]:
    return [artist for artist in artists if type(artist).__name__ == kind]


def _chart(axes: Any) -> Chart:
    chart: Chart = {"title": axes.get_title() or None}
    lines = [line for line in axes.get_lines() if line.get_transform() == axes.transData]
    if wedges := _of_kind(axes.patches, "Wedge"):
        return chart | {"type": "pie", "elements": [_slice(wedge) for wedge in wedges]}
    if boxes := [box for box in vars(axes).get("_vmpool_boxes", ()) if box[1] in lines]:
        return chart | _boxes(axes, boxes)
    if groups := _of_kind(axes.containers, "BarContainer"):
        return chart | _bars(axes, groups)
    if clouds := _of_kind(axes.collections, "PathCollection"):
        series = [(_name(cloud, "Group", n), cloud.get_offsets()) for n, cloud in enumerate(clouds)]
        return chart | _points(axes, "scatter", series)
    if lines := [line for line in lines if len(line.get_xydata())]:
        series = [(_name(line, "Line", n), line.get_xydata()) for n, line in enumerate(lines)]
        return chart | _points(axes, "line", series)
    return chart | {"type": "unknown", "elements": []}


def _name(artist: Any, word: str, number: int) -> str:
    label = str(artist.get_label() or "_")
    return f"{word} {number}" if label.startswith("_") else label


def _labels(x_axis: Any, y_axis: Any) -> Chart:
    fields: Chart = {}
    for name, axis in (("x", x_axis), ("y", y_axis)):
        label = axis.get_label_text() or None
        unit = _UNIT.search(label or "")
        fields |= {f"{name}_label": label, f"{name}_unit": unit and (unit[1] or unit[2])}
    return fields


def _scale(axis: Any) -> tuple[str, Callable[[float], Any]]:
    """Returns an axis's scale, and what turns a coordinate back into the kind of value that was plotted."""
    converter = type(axis.get_converter() if hasattr(axis, "get_converter") else axis.converter).__name__
    if "Category" in converter:
        names = {number: name for name, number in axis.units._mapping.items()}
        return "categorical", lambda at: names.get(at, at)
    if "Period" in converter:
        return "datetime", lambda at: sys.modules["pandas"].Period(ordinal=int(at), freq=axis.freq)
    if "Date" in converter:
        return "datetime", lambda at: sys.modules["matplotlib.dates"].num2date(at).replace(tzinfo=None)
    return axis.get_scale(), lambda at: at


def _points(axes: Any, kind: str, series: list[tuple[str, Any]]) -> Chart:
    if sum(len(points) for _, points in series) > MAX_VALUES // 2:
        raise OverflowError
    chart, converters = {"type": kind, **_labels(axes.xaxis, axes.yaxis)}, []
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"], convert = _scale(axis)
        chart[f"{name}_ticks"] = [convert(at) for at in axis.get_majorticklocs()]
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_majorticklabels()]
        converters.append(convert)

    def restored(point: list[float | None]) -> list[Any]:
        return [None if at is None or at != at else convert(at) for convert, at in zip(converters, point)]

    elements = [{"label": label, "points": [*map(restored, points.tolist())]} for label, points in series]
    return chart | {"elements": elements}


def _category(axis: Any, at: float) -> str:
    """Returns the tick's text where ticks name things, and else the position itself."""
    scale, convert = _scale(axis)
    if scale == "categorical" or type(axis.get_major_locator()).__name__ == "FixedLocator":
        ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels())
        distance, text = min(((abs(place - at), label.get_text()) for place, label in ticks), default=(1, ""))
        if distance <= 0.5:
            return str(text)
    return str(convert(at)) if scale == "datetime" else f"{at:.10g}"


def _oriented(axes: Any, lying: bool) -> tuple[Any, Any]:
    """Returns the axis of the categories and then that of the values, however they are drawn."""
    return (axes.yaxis, axes.xaxis) if lying else (axes.xaxis, axes.yaxis)


def _bars(axes: Any, groups: list[Any]) -> Chart:
    lying = groups[0].orientation == "horizontal"
    categories, values = _oriented(axes, lying)
    elements = []
    for number, group in enumerate(groups):
        for bar, value in zip(group.patches, group.datavalues):
            middle = bar.get_y() + bar.get_height() / 2 if lying else bar.get_x() + bar.get_width() / 2
            name = _name(group, "Group", number)
            elements.append({"label": _category(categories, middle), "group": name, "value": float(value)})
    return {"type": "bar", **_labels(categories, values), "elements": elements}


def _boxes(axes: Any, boxes: list[Any]) -> Chart:
    (first_x, _), (last_x, _) = boxes[0][1].get_xydata()
    lying = bool(first_x == last_x)
    categories, values = _oriented(axes, lying)
    elements = [
        {
            "label": _category(categories, median.get_xydata()[:, int(lying)].mean()),
            **{field: float(figures[key]) for field, key in _BOX_FIELDS.items()},
            "outliers": list(figures.get("fliers", ())),
        }
        for figures, median in boxes
    ]
    return {"type": "box_and_whisker", **_labels(categories, values), "elements": elements}


def _slice(wedge: Any) -> Chart:
    angle = round(abs(float(wedge.theta2 - wedge.theta1)), 4)
    return {"label": wedge.get_label(), "angle": angle, "radius": wedge.r}
