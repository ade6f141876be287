"""Words how a cell or a command ended: what happened, what was lost, and what to do next."""

import signal
from typing import Any

from vmpool.agent.replies import Death, WorkReply
from vmpool.policy.decision import Reason
from vmpool.policy.rules import in_words
from vmpool.service.api.collector import Collector
from vmpool.saved.lease import Lease
from vmpool.text import printable, size

_NO_SPACE = ("No space left on device", "ENOSPC")
_NO_PROCESSES = ("Resource temporarily unavailable", "can't start new thread", "Cannot fork", "EAGAIN")
_NO_ROUTE = ("Temporary failure in name resolution", "Network is unreachable", "EAI_AGAIN", "ENETUNREACH")
_LOST = "The interpreter was restarted, so its variables are lost. Files are kept."


def _memory_note(lease: Lease) -> str:
    return (
        f"The sandbox ran out of memory (its limit is {lease.memory_mib} MiB). Work on less data at a time."
    )


def _how(death: Death) -> str:
    if death.status >= 0:
        return f"exited with code {death.status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-death.status, f'signal {-death.status}')}"


def _stop_text(reply: WorkReply, timeout_s: float | None) -> str:
    if reply.stopped == "cancelled":
        return "was cancelled"
    return f"timed out after {timeout_s:g} s" if timeout_s else "timed out"


def _notes(reply: WorkReply, lease: Lease, complaints: str) -> list[str]:
    notes = []
    if reply.earlier_death:
        notes.append(f"Before this cell, the interpreter {_how(reply.earlier_death)}. {_LOST}")
    for stream, (path, kept, complete) in reply.saved.items():
        part = "All" if complete else f"The first {size(kept)}"
        notes.append(f"{part} of {stream} is in the sandbox's file {printable(path, 200)}.")
    if reply.displays_dropped:
        notes.append(
            "Some displays were dropped: a cell may show up to 512 parts and 32 MiB. Save them as files."
        )
    if any(sign in complaints for sign in _NO_SPACE):
        notes.append(
            f"The sandbox's disk holds {lease.disk_mib} MiB, and /dev/shm {lease.memory_mib // 4} MiB. "
            "Remove files to make room."
        )
    if any(sign in complaints for sign in _NO_PROCESSES):
        notes.append(f"The sandbox's limit of {lease.max_processes} processes and threads may be the cause.")
    return notes


def denial_note(denials: dict[str, str], allowed: list[str], cut: str | None) -> str:
    stopped = ", ".join(f"{place} ({reason})" for place, reason in denials.items())
    if set(denials.values()) == {Reason.LIMIT}:
        return f"The network policy stopped {stopped}. Close some connections first."
    because = f", because {cut}" if cut else ""
    return f"The network policy stopped {stopped}. Trying again will not help: {_reach(allowed)}{because}."


def _reach(allowed: list[str]) -> str:
    return f"this sandbox may reach only {in_words(allowed)}" if allowed else "this sandbox has no network"


def ignored_the_proxy(result: dict[str, Any]) -> bool:
    complaints = result["stderr"][-4000:] + (result.get("error") or {}).get("message", "")
    return any(sign in complaints for sign in _NO_ROUTE)


def proxy_note(allowed: list[str]) -> str:
    how = ", through the HTTP and SOCKS5 proxy in $HTTPS_PROXY" if allowed else ""
    return f"A program could not connect, because {_reach(allowed)}{how}."


def _common(reply: WorkReply, output: Collector, lease: Lease) -> dict[str, Any]:
    stderr = output.text("stderr")
    complaints = stderr[-4000:] + (reply.error.message if reply.error else "")
    return {
        "stdout": output.text("stdout"),
        "stderr": stderr,
        "truncated": output.truncated,
        "denied": [],
        "notes": _notes(reply, lease, complaints),
    }


def command_result(
    reply: WorkReply, output: Collector, lease: Lease, timeout_s: float | None
) -> dict[str, Any]:
    result = _common(reply, output, lease)
    if reply.stopped:
        result["notes"].append(
            f"The command {_stop_text(reply, timeout_s)}, and all its processes were ended."
        )
    if reply.out_of_memory:
        result["notes"].append(_memory_note(lease))
    return result | {
        "exit_code": reply.exit_code,
        "timed_out": reply.stopped == "timeout",
        "out_of_memory": reply.out_of_memory,
    }


def _error(kind: str, name: str, message: str, exit_code: int = 1, **more: Any) -> dict[str, Any]:
    fields = {"kind": kind, "name": name, "message": message, "exit_code": exit_code}
    return {"traceback": "", "state_lost": False, **fields, **more}


def _cell_error(
    reply: WorkReply, traceback: str, lease: Lease, timeout_s: float | None
) -> dict[str, Any] | None:
    if reply.stopped:
        if reply.never_started:
            fate = (
                "before it began: an earlier cell is still running in this context. Wait for it, or stop it."
            )
        elif reply.death:
            fate = f"and did not stop when interrupted. {_LOST}"
        else:
            fate = "and was interrupted. Its variables are kept."
        name, exit_code = ("Timeout", 124) if reply.stopped == "timeout" else ("Cancelled", 130)
        message = f"The cell {_stop_text(reply, timeout_s)} {fate}"
        return _error(
            reply.stopped, name, message, exit_code, traceback=traceback, state_lost=bool(reply.death)
        )
    if death := reply.death:
        exit_code = death.status if death.status >= 0 else 128 - death.status
        if reply.out_of_memory:
            return _error(
                "out_of_memory", "OutOfMemory", f"{_memory_note(lease)} {_LOST}", exit_code, state_lost=True
            )
        message = f"The interpreter {_how(death)}. {_LOST}"
        return _error("interpreter_died", "InterpreterDied", message, exit_code, state_lost=True)
    if error := reply.error:
        message = (
            f"{error.message} {_memory_note(lease)}".strip()
            if error.kind == "out_of_memory"
            else error.message
        )
        return _error(error.kind, error.name, message, error.exit_code, traceback=traceback)
    return None


def cell_result(reply: WorkReply, output: Collector, lease: Lease, timeout_s: float | None) -> dict[str, Any]:
    result = _common(reply, output, lease)
    if reply.out_of_memory and not reply.death:
        result["notes"].append(f"A process that the cell started was killed. {_memory_note(lease)}")
    return result | {
        "value": output.text("value") if reply.has_value else None,
        "displays": output.displays(),
        "error": _cell_error(reply, output.text("traceback"), lease, timeout_s),
    }


def command_as_cell(done: dict[str, Any]) -> dict[str, Any]:
    """For `language="bash"`."""
    error = None
    if done["exit_code"]:
        kind = "timeout" if done["timed_out"] else "out_of_memory" if done["out_of_memory"] else "exit"
        error = _error(kind, "exit", str(done["exit_code"]), done["exit_code"])
        if kind != "exit":
            error |= {"name": kind.title().replace("_", ""), "message": done["notes"].pop()}
        if kind == "timeout":
            error["exit_code"] = 124
    shared: dict[str, Any] = {
        key: done[key]
        for key in ("stdout", "stderr", "truncated", "denied", "notes", "sandbox_id")
        if key in done
    }
    return {**shared, "value": None, "displays": [], "error": error}
