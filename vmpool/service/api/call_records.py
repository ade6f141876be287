"""Chooses what the audit log keeps of a call."""

import hashlib
import os
import shlex
from functools import cache
from typing import Any

from vmpool.errors import VmpoolError
from vmpool.rpc.requests import Log, Request
from vmpool.service.api.context import Context
from vmpool.text import decoded

_MAX_CODE_BYTES = 1 << 20
_MAX_FIELD_CHARACTERS = 4096
_MAX_ITEM_CHARACTERS = 256


def _bounded(name: str, value: Any) -> dict[str, Any]:
    """Returns a field, cut to its limit. A list or a map that lost items comes with their number."""
    if isinstance(value, str):
        return {name: value[:_MAX_FIELD_CHARACTERS]}
    if not isinstance(value, list | dict):
        return {name: value}
    kept, room = [], _MAX_FIELD_CHARACTERS
    for texts in value.items() if isinstance(value, dict) else zip(value):
        cut = [text[:_MAX_ITEM_CHARACTERS] for text in texts]
        if (room := room - sum(map(len, cut)) - 4) < 0:
            break
        kept.append(cut)
    shown = dict(kept) if isinstance(value, dict) else [text for (text,) in kept]
    return {name: shown, f"{name}_left_out": len(value) - len(kept) or None}


def who(context: Context) -> dict[str, Any]:
    """Returns the fields that name a call and its caller."""
    return {
        "call": context.call_id.name,
        "tenant": context.caller.tenant,
        "token": context.caller.name,
        "front": context.front,
        "via": context.via,
        "method": context.method,
    }


@cache
def _logged_fields(request_type: type[Request]) -> list[tuple[str, Log]]:
    fields = sorted(request_type.model_fields.items())
    return [(name, how) for name, field in fields for how in field.metadata if isinstance(how, Log)]


def of_request(request: Request, with_code: bool) -> dict[str, Any]:
    """Returns a request's fields as their `Log` marks say. `with_code` keeps code besides its hash."""
    fields: dict[str, Any] = {}
    for name, how in _logged_fields(type(request)):
        value = getattr(request, name)
        if name not in request.model_fields_set or (not value and value != []):
            continue
        match how:
            case Log.VALUE:
                fields |= _bounded("for_tenant" if name == "tenant" else name, value)
            case Log.PATH:
                fields[name] = value.decode(errors="backslashreplace")
            case Log.CODE:
                fields |= _of_code(name, value, with_code)
            case Log.ARGV:
                line = shlex.join(map(os.fsdecode, value)).encode(errors="surrogateescape")
                fields |= _of_code("command", line, with_code)
            case Log.SIZE:
                fields[f"{name}_bytes"] = len(value)
            case Log.NAMES:
                fields |= _bounded(f"{name}_names", sorted(value))
    return fields


def _of_code(name: str, code: bytes, with_code: bool) -> dict[str, Any]:
    fields = {f"{name}_sha256": hashlib.sha256(code).hexdigest(), f"{name}_bytes": len(code)}
    if with_code:
        fields[name] = decoded(code[:_MAX_CODE_BYTES])
    return fields


def of_result(result: Any) -> dict[str, Any]:
    """Returns a result's outcome, with no text of the guest's, which could hold anything."""
    if not isinstance(result, dict):
        return {"outcome": "ok"}
    details = {
        "exit_code": result.get("exit_code"),
        "job": result.get("number"),
        "usage": result.get("usage"),
    }
    return {"outcome": _outcome(result), **details}


def _outcome(result: dict[str, Any]) -> str:
    if error := result.get("error"):
        return str(error["kind"])
    if failure := result.get("failure"):
        return str(failure[0])
    if result.get("timed_out"):
        return "timeout"
    return "out_of_memory" if result.get("out_of_memory") else "ok"


def of_error(error: BaseException) -> dict[str, Any]:
    """Returns a failure's outcome."""
    if isinstance(error, VmpoolError):
        return {"outcome": type(error).__name__, "why": getattr(error, "reason", None)}
    return {"outcome": "bug" if isinstance(error, Exception) else "cancelled"}
