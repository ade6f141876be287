"""Extracts the data behind a display as JSON: a list's or a dict's, a table's, and a chart's."""

from __future__ import annotations

import json
import math
import sys
from contextlib import suppress
from typing import Any

from guest_agent.layout import CHART_PART, MAX_VALUES, TABLE_PART


def extracts_of(value: Any) -> dict[str, Any] | None:
    """Returns a value's data by MIME type, or None if it has data that is too large or too odd."""
    pandas, figures = sys.modules.get("pandas"), sys.modules.get("matplotlib.figure")
    try:
        if type(value) in (list, dict):
            return {"application/json": _dumps(value)}
        if pandas and isinstance(value, pandas.DataFrame):
            if value.size > MAX_VALUES:
                return None
            return {TABLE_PART: _dumps({name: column.tolist() for name, column in value.items()})}
        if figures and isinstance(value, figures.Figure):
            from guest_agent.python_cell.charts import chart_of

            return {CHART_PART: _dumps(chart_of(value))}
    except Exception:
        return None
    return {}


def with_strict_json(bundle: dict[str, Any]) -> dict[str, Any]:
    """Makes a bundle's JSON valid and ASCII, or leaves it out, since the host passes it on unread."""
    kept = {}
    for mime_type, content in bundle.items():
        if not str(mime_type).endswith("json") or isinstance(content, _Json):
            kept[mime_type] = content
            continue
        with suppress(Exception):
            kept[mime_type] = _dumps(json.loads(content) if isinstance(content, (str, bytes)) else content)
    return kept


class _Json(str):
    pass


def _dumps(whole: object) -> _Json:
    left = 3 * MAX_VALUES

    def plain(value: Any) -> Any:
        nonlocal left
        if (left := left - 1) < 0:
            raise OverflowError
        if value is None or isinstance(value, (str, int)):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if isinstance(value, dict):
            return {str(key): plain(item) for key, item in value.items()}
        if isinstance(value, (list, tuple, set)):
            return [plain(item) for item in value]
        kind = type(value)
        if kind.__name__ in ("NaTType", "NAType"):
            return None
        if kind.__name__ == "datetime64":
            return plain(value.astype("datetime64[us]").item())
        for method in ("isoformat", "tolist", "to_timestamp"):
            if hasattr(kind, method):
                return plain(getattr(value, method)())
        return str(value)

    return _Json(json.dumps(plain(whole), allow_nan=False))
