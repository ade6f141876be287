"""Publishes the tools' arguments in a plain form, and takes them as models really send them."""

import re
from typing import Any

_FREE_TEXT = ("path", "cwd", "input")
_NOTHING = ("null", "none", "undefined")


def plain_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Gives each argument one type and no title: strict clients want that, and it saves tokens."""
    properties = {}
    for name, field in schema.get("properties", {}).items():
        merged = {**field, **field.get("anyOf", [{}])[0]}
        properties[name] = {k: v for k, v in merged.items() if k not in ("anyOf", "title") and v is not None}
    required = {"required": schema["required"]} if "required" in schema else {}
    return {"type": "object", "properties": properties, **required, "additionalProperties": False}


def tidied(arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """Drops the optional arguments that plainly mean "not given", and corrects the spelling of choices."""
    kept = {}
    for name, value in arguments.items():
        field = schema["properties"].get(name, {})
        if name in schema.get("required", ()) or not _means_nothing(name, value, field):
            choices = {_letters(choice): choice for choice in field.get("enum", ())}
            kept[name] = choices.get(_letters(value), value) if choices and isinstance(value, str) else value
    return kept


def _means_nothing(name: str, value: object, field: dict[str, Any]) -> bool:
    if isinstance(value, str):
        return not value or (name not in _FREE_TEXT and value.strip().lower() in _NOTHING)
    is_never_zero = field.get("exclusiveMinimum") == 0 or field.get("minimum") == 1
    return value is None or (value == 0 and is_never_zero)


def _letters(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text[:40].lower())
