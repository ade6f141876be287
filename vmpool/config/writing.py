"""Writes settings as a configuration file."""

from typing import Any

import tomli_w


def as_toml(settings: dict[str, Any]) -> str:
    """Returns settings as TOML. Keys whose value is None are left out, since TOML has no null."""
    return tomli_w.dumps(_without_none(settings))


def _without_none(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_none(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value is not None
    }
