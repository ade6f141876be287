"""Serves the code interpreter: cells and their contexts."""

import codecs
import re
import secrets
import time
from collections.abc import Awaitable
from typing import Any

from pydantic import BaseModel

from vmpool.errors import NotFound
from vmpool.fronts.e2b.exchange import Exchange, as_json, parse
from vmpool.fronts.e2b.failures import Failure, unsupported
from vmpool.fronts.e2b.results import result_line
from vmpool.text import printable

EXECUTE_PATH = "/execute"

_LANGUAGES = {
    **{name: name for name in ("python", "javascript", "typescript", "bash")},
    "js": "javascript",
    "ts": "typescript",
}
_ON_CONTEXT = re.compile(r"/contexts/([^/]+)(/restart)?")
_KEEP_ALIVE_S = 5
_Decoder = codecs.getincrementaldecoder("utf-8")


class Execution(BaseModel):
    """Asks to run a cell."""

    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


class NewContext(BaseModel):
    """Asks for a context."""

    language: str | None = None
    cwd: str | None = None


async def answer(exchange: Exchange) -> None:
    """Serves a request to the interpreter's port."""
    body, route = await exchange.body(), (exchange.method, exchange.path)
    named = _ON_CONTEXT.fullmatch(exchange.path)
    if route == ("POST", EXECUTE_PATH):
        await _execute(exchange, parse(Execution, body))
    elif route == ("POST", "/contexts"):
        new = parse(NewContext, body)
        parameters = {"language": _language(new.language), "context": secrets.token_hex(8), "cwd": new.cwd}
        await exchange.reply(200, _describe(await exchange.call_inside("context.open", parameters)))
    elif route == ("GET", "/contexts"):
        await exchange.reply(200, [*map(_describe, await exchange.call_inside("context.list", {}))])
    elif named and exchange.method == ("POST" if named[2] else "DELETE"):
        await exchange.call_inside("context.restart" if named[2] else "context.close", _context(named[1]))
        await exchange.reply(204)
    else:
        raise Failure(501, "The code interpreter does not have this route.")


def _language(name: str | None) -> str:
    if language := _LANGUAGES.get((name or "python").strip().lower()):
        return language
    instead = (
        "Use python, javascript, typescript or bash, or put its tools in a template and run them as commands."
    )
    raise unsupported(f"interpreter for `{printable(name or '', 40)}`", instead)


def _describe(context: dict[str, str]) -> dict[str, str]:
    return {
        "id": "{language}-{context}".format(**context),
        "language": context["language"],
        "cwd": context["cwd"],
    }


def _context(context_id: str) -> dict[str, Any]:
    language, _, name = context_id.partition("-")
    if language not in _LANGUAGES.values() or not 0 < len(name) <= 128:
        raise NotFound(f"The sandbox has no context `{printable(context_id, 80)}`.")
    return {"language": language, "context": name, "must_exist": True}


def _line(kind: str, **fields: object) -> bytes:
    return as_json({"type": kind, **fields}) + b"\n"


def _printed(stream: str, text: str) -> bytes:
    return _line(stream, text=text, timestamp=time.time_ns()) if text else b""


async def _execute(exchange: Exchange, request: Execution) -> None:
    """Runs a cell, and streams its output.

    A client that runs out of time just hangs up, which interrupts the cell.
    """
    decoders = {stream: _Decoder("replace") for stream in ("stdout", "stderr")}
    showed_value = False

    def emit(stream: str, data: Any) -> Awaitable[None]:
        nonlocal showed_value
        if stream == "count":
            return exchange.write(_line("number_of_executions", execution_count=data))
        if stream == "display":
            showed_value |= data["is_value"]
            return exchange.write(result_line(**data))
        return exchange.write(_printed(stream, decoders[stream].decode(data)))

    if request.context_id and request.language:
        raise Failure(400, "Give either a context or a language.")
    parameters = {
        **_context(request.context_id or f"{_language(request.language)}-default"),
        "code": request.code,
        "env": request.env_vars,
        "timeout_s": exchange.service.config.now.limits.max_timeout_s,
        "stream": True,
        "extracts": True,
    }
    exchange.reply_headers["content-type"] = "application/x-ndjson"
    with exchange.kept_alive(_KEEP_ALIVE_S, _line("keepalive")):
        cell = await exchange.call_inside("run_code", parameters, emit=emit)
    lines = [_printed(stream, decoder.decode(b"", final=True)) for stream, decoder in decoders.items()]
    lines += [_printed("stderr", f"[vmpool] {note}\n") for note in cell["notes"]]
    if cell["value"] is not None and not showed_value:
        lines.append(result_line({"text/plain": cell["value"]}, is_value=True))
    if error := cell["error"]:
        lines.append(_line("error", name=error["name"], value=error["message"], traceback=error["traceback"]))
    await exchange.end(b"".join([*lines, _line("end_of_execution")]))
