"""Encodes a cell's value for a caller who wants it as data."""

from __future__ import annotations

import sys
from json import JSONEncoder
from typing import Any


def as_json(value: object) -> bytes:
    """Returns the value as JSON, or raises an error that says why it is none."""
    try:
        return JSONEncoder(allow_nan=False, default=_plain).encode(value).encode()
    except (TypeError, ValueError) as error:
        raise TypeError(f"The cell's value is not JSON: {error}.") from None


def _plain(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biufUO":
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}. Convert that to lists, dicts, text and numbers")
