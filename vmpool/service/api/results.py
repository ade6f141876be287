"""Words how a cell, a command or a program ended: what happened, what was lost, and what to do next."""

import signal

from guest_agent.layout import MAX_VALUES
from vmpool import errors
from vmpool.agent.replies import Death, JobInfo, JobRead, ProgramReply, WorkReply, WorkUsage
from vmpool.errors import SandboxGone
from vmpool.policy.decision import Reason
from vmpool.policy.rules import in_words
from vmpool.rpc.results import (
    CellFailure,
    CellResult,
    CommandResult,
    JobProgress,
    JobSummary,
    ProgramResult,
    Usage,
    WorkResult,
)
from vmpool.saved.lease import Lease
from vmpool.service.api.collector import Collector
from vmpool.text import decoded, printable, size

_NO_SPACE = ("No space left on device", "ENOSPC")
_NO_PROCESSES = ("Resource temporarily unavailable", "can't start new thread", "Cannot fork", "EAGAIN")
_NO_ROUTE = ("Temporary failure in name resolution", "Network is unreachable", "EAI_AGAIN", "ENETUNREACH")
_EXIT_CODES = {"timeout": 124, "cancelled": 130}
_DROPPED = "Some displays were dropped: a cell may show up to 512 parts and 32 MiB. Save them as files."
_DATA_DROPPED = (
    f"A table, a chart or a JSON value is shown without its data, which has more than {MAX_VALUES:,} values "
    "or cannot be read. Save it as a file."
)
_NEVER_STARTED = "before it began: an earlier cell is still running in this context. Wait for it, or stop it."
_LOST = "The interpreter was restarted, so its variables are lost. Files are kept."


def _memory_note(lease: Lease) -> str:
    limit = f"its limit is {lease.memory_mib} MiB"
    return f"The sandbox ran out of memory ({limit}). Work on less data at a time."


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
    if reply.stale_modules:
        notes.append(
            f"These modules have changed since they were imported: {printable(reply.stale_modules, 500)}. "
            "They are stale, and their old code runs until importlib.reload loads each again."
        )
    if reply.displays_dropped:
        notes.append(_DROPPED)
    if reply.data_dropped:
        notes.append(_DATA_DROPPED)
    if reply.output_cut:
        notes.append(
            "The interpreter died while it was printing, so up to 64 KiB of its last output is lost."
        )
    if reply.later_output and not lease.once:
        path = printable(reply.later_output, 200)
        notes.append(f"What background work prints between calls is in the sandbox's file {path}.")
    if any(sign in complaints for sign in _NO_SPACE):
        sizes = f"{lease.disk_mib} MiB, and /dev/shm {lease.memory_mib // 4} MiB"
        notes.append(f"The sandbox's disk holds {sizes}. Remove files to make room.")
    if any(sign in complaints for sign in _NO_PROCESSES):
        notes.append(f"The sandbox's limit of {lease.max_processes} processes and threads may be the cause.")
    return notes


def denial_note(denials: dict[str, str], allowed: list[str], cut: str | None) -> str:
    """Words the destinations that the network policy stopped."""
    stopped = ", ".join(f"{destination} ({reason})" for destination, reason in denials.items())
    if set(denials.values()) == {Reason.LIMIT}:
        return f"The network policy stopped {stopped}. Close some connections first."
    because = f", because {cut}" if cut else ""
    return f"The network policy stopped {stopped}. Trying again will not help: {_reach(allowed)}{because}."


def _reach(allowed: list[str]) -> str:
    return f"this sandbox may reach only {in_words(allowed)}" if allowed else "this sandbox has no network"


def complaints_in(reply: WorkReply, output: Collector) -> str:
    """Returns the text in which the work would say why it failed."""
    return output.complaints() + (reply.error.message if reply.error else "")


def found_no_route(complaints: str) -> bool:
    """Tells whether the work's errors read like those of a program that ignored the proxy."""
    return any(sign in complaints for sign in _NO_ROUTE)


def proxy_note(allowed: list[str]) -> str:
    """Words why a program that ignores the proxy could not connect."""
    how = ", through the HTTP and SOCKS5 proxy in $HTTPS_PROXY" if allowed else ""
    return f"A program could not connect, because {_reach(allowed)}{how}."


def _common(reply: WorkReply, output: Collector, lease: Lease) -> WorkResult:
    notes = _notes(reply, lease, complaints_in(reply, output))
    if output.is_over_quota and output.truncated:
        notes.append("Less output was kept, because your calls hold their quota of it (max_buffered_mib).")
    return {
        "stdout": output.text("stdout"),
        "stderr": output.text("stderr"),
        "truncated": output.truncated or reply.output_cut,
        "denied": [],
        "notes": notes,
        "usage": _usage(reply.usage) if reply.usage else None,
    }


def _usage(used: WorkUsage) -> Usage:
    peak_mib = round(used.peak_bytes / (1 << 20), 1)
    return {"wall_s": round(used.wall_s, 6), "cpu_s": round(used.cpu_s, 6), "peak_memory_mib": peak_mib}


def _command_notes(reply: WorkReply, lease: Lease, timeout_s: float | None) -> list[str]:
    stopped = f"The command {_stop_text(reply, timeout_s)}, and all its processes were ended."
    return ([stopped] if reply.stopped else []) + ([_memory_note(lease)] if reply.out_of_memory else [])


def command_result(
    reply: WorkReply, output: Collector, lease: Lease, timeout_s: float | None
) -> CommandResult:
    """Builds a command's result from the agent's reply and its output."""
    result = _common(reply, output, lease)
    result["notes"] += _command_notes(reply, lease, timeout_s)
    return {
        **result,
        "exit_code": reply.exit_code,
        "timed_out": reply.stopped == "timeout",
        "out_of_memory": reply.out_of_memory,
    }


def program_result(
    reply: ProgramReply, output: Collector, lease: Lease, timeout_s: float, memory_mib: int | None
) -> ProgramResult:
    """Builds a program's result from the agent's reply and its output."""
    result = command_result(reply, output, lease, timeout_s)
    result["notes"] = _notes(reply, lease, output.complaints())
    if reply.stopped:
        result["notes"].append(f"The program {_stop_text(reply, timeout_s)}.")
    if reply.out_of_memory:
        result["notes"].append(f"The program ran out of its {memory_mib or lease.memory_mib} MiB of memory.")
    return {**result, "failure": None, "reusable": reply.reusable}


def of_a_lost_sandbox(error: SandboxGone, output: Collector, lease: Lease, is_late: bool) -> ProgramResult:
    """Builds the result of a program whose sandbox ended under it. Some ends are a verdict."""
    out_of_memory = error.reason == "out_of_memory"
    timed_out = is_late and error.reason == "unresponsive"
    has_verdict = out_of_memory or timed_out
    return {
        **_common(WorkReply(), output, lease),
        "truncated": True,
        "notes": [f"{error} What the program printed is lost."],
        "exit_code": 128 + signal.SIGKILL if has_verdict else None,
        "timed_out": timed_out,
        "out_of_memory": out_of_memory,
        "failure": None if has_verdict else errors.to_wire(error),
        "reusable": False,
    }


def _error(kind: str, message: str, exit_code: int, traceback: str = "", lost: bool = False) -> CellFailure:
    name = kind.title().replace("_", "")
    return CellFailure(
        kind=kind, name=name, message=message, traceback=traceback, exit_code=exit_code, state_lost=lost
    )


def _cell_error(reply: WorkReply, trace: str, lease: Lease, timeout_s: float | None) -> CellFailure | None:
    if reply.stopped:
        if reply.never_started:
            fate = _NEVER_STARTED
        elif reply.death:
            fate = f"and did not stop when interrupted. {_LOST}"
        else:
            fate = "and was interrupted. Its variables are kept."
        message = f"The cell {_stop_text(reply, timeout_s)} {fate}"
        return _error(reply.stopped, message, _EXIT_CODES[reply.stopped], trace, lost=bool(reply.death))
    if death := reply.death:
        exit_code = death.status if death.status >= 0 else 128 - death.status
        if reply.out_of_memory:
            return _error("out_of_memory", f"{_memory_note(lease)} {_LOST}", exit_code, lost=True)
        return _error("interpreter_died", f"The interpreter {_how(death)}. {_LOST}", exit_code, lost=True)
    if not (error := reply.error):
        return None
    message = error.message
    if error.kind == "out_of_memory":
        message = f"{message} {_memory_note(lease)}".strip()
    return _error(error.kind, message, error.exit_code, trace) | {"name": error.name}


def cell_result(reply: WorkReply, output: Collector, lease: Lease, timeout_s: float | None) -> CellResult:
    """Builds a cell's result from the agent's reply and its output."""
    result = _common(reply, output, lease)
    if reply.out_of_memory and not reply.death:
        result["notes"].append(f"A process that the cell started was killed. {_memory_note(lease)}")
    data = output.take_json()
    in_bytes = zip(*reply.display_offsets, strict=True)
    before = map(output.in_characters, ("stdout", "stderr"), in_bytes)
    return {
        **result,
        "value": output.text("value") if reply.has_value else None,
        "json": data,
        "displays": output.displays(),
        "display_offsets": list(map(list, zip(*before, strict=True))),
        "earlier_output": reply.earlier_output,
        "error": _cell_error(reply, output.text("traceback"), lease, timeout_s),
    }


def bash_result(reply: WorkReply, output: Collector, lease: Lease, timeout_s: float | None) -> CellResult:
    """Builds the result of a cell in bash, which runs as a command."""
    result, notes, error = _common(reply, output, lease), _command_notes(reply, lease, timeout_s), None
    if reply.exit_code and reply.stopped == "timeout":
        error = _error("timeout", notes.pop(0), _EXIT_CODES["timeout"])
    elif reply.exit_code and reply.out_of_memory:
        error = _error("out_of_memory", notes.pop(), reply.exit_code)
    elif reply.exit_code:
        error = _error("exit", str(reply.exit_code), reply.exit_code) | {"name": "exit"}
    result["notes"] += notes
    return {
        **result,
        "value": None,
        "json": None,
        "displays": [],
        "display_offsets": [],
        "earlier_output": "",
        "error": error,
    }


def job_progress(reply: JobRead, output: Collector, result: WorkResult) -> JobProgress:
    """Returns how far a job has come. If older output is gone, it says so in the result."""
    job = reply.job
    if job.missed:
        result["truncated"] = True
        result["notes"].append(f"{job.missed} bytes of older output are gone: a job keeps its last 2 MiB.")
    return JobProgress(
        job=job.number, offset=job.offset, running=not job.ended, queued=job.is_queued, events=output.events
    )


def job_summary(job: JobInfo) -> JobSummary:
    """Returns what a caller is shown of a job."""
    summary = decoded(job.summary[:200])
    return JobSummary(number=job.number, kind=job.kind, summary=summary, pid=job.pid, running=job.running)
