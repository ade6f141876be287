"""Runs what warms a template's machine before its snapshot, and each clone after its restore."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from guest_agent.preload import WARM_UP
from vmpool import deadlines
from vmpool.errors import HostError
from vmpool.guests.guest import Guest
from vmpool.images.templates import Template
from vmpool.text import printable

_STEP_S = 120 * deadlines.SCALE
_KEPT_BYTES = 2048


async def _run(guest: Guest, kind: str, source: str = "", **arguments: Any) -> tuple[Mapping[str, Any], str]:
    """Gives the result, and the end of what it printed."""
    printed = bytearray()

    def note(_: str, data: bytes | int) -> None:
        printed[:] = (printed + data)[-_KEPT_BYTES:] if isinstance(data, bytes) else printed

    data = source.encode()
    usual = {"warm_up": True, "source_bytes": len(data), "keep_bytes": _KEPT_BYTES, "timeout_s": _STEP_S}
    result = await guest.link.call(kind, usual | arguments, data, on_output=note)
    said = str(result.get("message", "")).encode() or bytes(printed)
    return result, " | ".join(printable(line, 300) for line in said.splitlines()[-6:])


def _failed(result: Mapping[str, Any]) -> bool:
    return any(result.get(key) for key in ("failure", "error", "death", "stopped", "exit_code"))


async def touch_interpreter(guest: Guest, preloaded: bool = False) -> None:
    """Reseeds the interpreter, if there is one, and pages in what the first real cell needs."""
    which = {"preloaded": True} if preloaded else {"if_running": True}
    result, said = await _run(guest, "cell", "print(end=''); 1", **which)
    if _failed(result):
        raise guest.machine.failure(f"its first cell failed ({said})")


async def preload(guest: Guest) -> None:
    """Starts a second interpreter, and has it import and use pandas."""
    result, said = await _run(guest, "cell", WARM_UP, preloaded=True)
    if _failed(result):
        raise HostError(f"Importing pandas failed. It ended with: {said}")


async def warm_template(guest: Guest, name: str, template: Template) -> None:
    """Runs the template's warm-up cell, after its start command if all clones are to share that."""
    if template.start and template.start_once:
        await start(guest, name, template)
    result, said = await _run(guest, "cell", template.warm_up or "0")
    # A template needs no Python unless it has a warm-up.
    if _failed(result) and template.warm_up:
        raise HostError(f"The warm-up of the template `{name}` failed. Correct it. It ended with: {said}")
    await _run(guest, "command", "true")


async def start(guest: Guest, name: str, template: Template) -> None:
    """Runs the template's start command, and waits until it is ready."""
    assert template.start
    work = {"kind": "command", "user": template.start_user}
    job, said = await _run(guest, "job.start", template.start, work=work)
    give_up = time.monotonic() + _STEP_S
    while not _failed(job):
        probe, complaint = await _run(guest, "command", template.ready) if template.ready else ({}, "")
        state, said = await _run(guest, "job.read", job=job.get("number"), offset=0, wait_s=0)
        if _failed(state):
            break
        if not _failed(probe):
            return
        if time.monotonic() > give_up:
            raise HostError(
                f"The template `{name}` was not ready in {_STEP_S:g} s. Check its commands. "
                f"They printed: {said} | {complaint}"
            )
        await asyncio.sleep(0.1 * deadlines.SCALE)
    raise HostError(f"The start command of the template `{name}` failed. Correct it. It ended with: {said}")
