"""Writes settings as a configuration file."""

import json
from typing import Any


def _value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_pairs(value)) + "}"
    return json.dumps(value, ensure_ascii=False)


def _pairs(table: dict[str, Any]) -> list[str]:
    return [f"{_value(key)} = {_value(value)}" for key, value in table.items() if value is not None]


def as_toml(settings: dict[str, dict[str, Any]]) -> str:
    return "".join("\n".join([f"[{name}]", *_pairs(table), ""]) for name, table in settings.items())
