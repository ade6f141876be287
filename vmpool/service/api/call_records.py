"""What the audit log keeps of a call. A field is left out unless it is named here."""

import hashlib
import os
import shlex
from typing import Any

from vmpool.errors import VmpoolError
from vmpool.service.api.context import Context
from vmpool.rpc.requests import Request
from vmpool.text import decoded

_AS_THEY_ARE = frozenset(
    [
        "sandbox",
        "sandboxes",
        "pool",
        "pools",
        "snapshot",
        "name",
        "tenant",
        "labels",
        "allow",
        "deny",
        "language",
        "context",
        "user",
        "background",
        "job",
        "pid",
        "signal",
        "term_s",
        "alias",
        "key",
        "public_ports",
        "wants_sudo",
        "privileged",
        "port",
        "count",
        "seconds",
        "recursive",
        "mode",
        "size",
        "ttl_s",
        "admin",
        "may_list",
        "metrics_only",
        "pause",
        "cancel",
        "reason",
        "relearn",
        "from_disk",
        "accept_old_runtime",
    ]
)
_PATHS = ("path", "destination", "target", "cwd")
_CODE = ("code", "command")
_INPUT = ("stdin", "data")
_MAX_TEXT, _MAX_CODE_BYTES = 4096, 1 << 20


def _bounded(value: Any) -> Any:
    if isinstance(value, list):
        return [_bounded(item) for item in value]
    return value[:_MAX_TEXT] if isinstance(value, str) else value


def who(context: Context) -> dict[str, Any]:
    caller = context.caller
    return {
        "call": context.call_id.name,
        "tenant": caller.tenant,
        "token": caller.name,
        "front": context.front,
        "via": context.via,
    }


def of_request(request: Request, with_code: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name in sorted(request.model_fields_set):
        if not (value := getattr(request, name)) and value != []:
            continue
        if name == "argv":
            name, value = "command", shlex.join(map(os.fsdecode, value)).encode(errors="surrogateescape")
        if name in _AS_THEY_ARE:
            fields["for_tenant" if name == "tenant" else name] = _bounded(value)
        elif name in _PATHS:
            fields[name] = value.decode(errors="backslashreplace")
        elif name in _CODE:
            fields |= {f"{name}_sha256": hashlib.sha256(value).hexdigest(), f"{name}_bytes": len(value)}
            fields |= {name: decoded(value[:_MAX_CODE_BYTES])} if with_code else {}
        elif name in _INPUT:
            fields[f"{name}_bytes"] = len(value)
        elif name == "env":
            fields["env_names"] = sorted(value)
    return fields


def of_result(result: Any) -> dict[str, Any]:
    """No text of the guest's, which could hold anything."""
    if not isinstance(result, dict):
        return {"outcome": "ok"}
    failure = (result.get("error") or {}).get("kind") or ("timeout" if result.get("timed_out") else None)
    return {"outcome": failure or "ok", "exit_code": result.get("exit_code"), "job": result.get("number")}


def of_error(error: BaseException) -> dict[str, Any]:
    if isinstance(error, VmpoolError):
        return {"outcome": type(error).__name__, "why": getattr(error, "reason", None)}
    return {"outcome": "bug" if isinstance(error, Exception) else "cancelled"}
