"""Defines the results that the client's calls return."""

from collections.abc import Callable
from typing import Any

from vmpool.errors import VmpoolError


class _Record:
    """Takes its fields from the daemon's reply. It is quicker to import than a dataclass."""

    def __init__(self, fields: dict[str, Any]) -> None:
        vars(self).update({name: fields[name] for name in type(self).__annotations__})

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in type(self).__annotations__)
        return f"{type(self).__name__}({fields})"


class CellError(_Record):
    """This describes why a cell failed."""

    kind: str
    """This is `exception`, `exit`, `timeout`, `cancelled`, `out_of_memory` or `interpreter_died`.

    Later versions may add more kinds.
    """
    name: str
    """This is the error's name, such as `ZeroDivisionError`."""
    message: str
    """This is the error's message."""
    traceback: str
    """This is the traceback as text, where there is one."""
    state_lost: bool
    """This is true if the interpreter was replaced. Its variables are then gone, but files are not."""
    exit_code: int
    """A script that failed in this way would have ended with this status."""


class Usage(_Record):
    """This says what a cell, a command or a program took, as its sandbox counted it."""

    wall_s: float
    """This many seconds passed from its start to its end, without time in a queue."""
    cpu_s: float
    """It used this many seconds of CPU, with the child processes that it waited for."""
    peak_memory_mib: float
    """Its largest process had this much resident memory. For a cell it is the interpreter's peak so far."""


class Output(_Record):
    """This is one of a cell's outputs: a stretch of text, or a display."""

    kind: str
    """This is `stdout`, `stderr` or `display`."""
    data: str | dict[str, str | bytes]
    """This is the text, or the display as `{MIME type: data}`."""


class CellResult(_Record):
    """This holds a cell's output, its last value, and its error if it failed."""

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self._display_offsets = fields["display_offsets"]

    @property
    def outputs(self) -> list[Output]:
        """These are the text and the displays, in the order in which they were made."""
        in_order = interleave(self.stdout, self.stderr, self.displays, self._display_offsets)
        return [Output({"kind": kind, "data": data}) for kind, data in in_order]

    stdout: str
    """This is the text that was written to standard output."""
    stderr: str
    """This is the text that was written to standard error."""
    truncated: bool
    """This is true if some of the output was left out."""
    value: str | None
    """This is the text of the cell's last expression, or `None` if it has no value."""
    json: Any
    """With `json=True`, this is the last expression as plain data. Otherwise it is `None`."""
    displays: list[dict[str, str | bytes]]
    """These are the cell's rich outputs, each as `{MIME type: data}`. Images are bytes."""
    earlier_output: str
    """This is an excerpt of what threads, timers and child processes printed since the cell before."""
    error: CellError | None
    """This says why the cell failed, and is `None` otherwise."""
    sandbox_id: str
    """The cell ran in this sandbox. The audit log finds a one-shot by it."""
    denied: list[str]
    """The network policy blocked these destinations since the sandbox's last result."""
    notes: list[str]
    """These are vmpool's own remarks, such as which limit was reached or where cut output is saved."""
    usage: Usage | None
    """This says what the work took. It is `None` from a sandbox that an older vmpool saved."""


class CommandResult(_Record):
    """This holds a command's output and exit status."""

    stdout: str
    """This is the text that was written to standard output."""
    stderr: str
    """This is the text that was written to standard error."""
    truncated: bool
    """This is true if some of the output was left out."""
    exit_code: int
    """This is the shell's exit status, or 128 plus the number of the signal that ended it."""
    timed_out: bool
    """This is true if the time-out stopped the work."""
    out_of_memory: bool
    """This is true if a process was killed for lack of memory."""
    denied: list[str]
    """The network policy blocked these destinations since the sandbox's last result."""
    notes: list[str]
    """These are vmpool's own remarks, such as which limit was reached or where cut output is saved."""
    usage: Usage | None
    """This says what the work took. It is `None` from a sandbox that an older vmpool saved."""


class ProgramResult(_Record):
    """This holds the verdict on one program of a batch."""

    exit_code: int | None
    """This is its exit status, or 128 plus the number of the signal that ended it. See also `failure`."""
    stdout: str
    """This is the text that was written to standard output."""
    stderr: str
    """This is the text that was written to standard error."""
    truncated: bool
    """This is true if some of the output was left out."""
    timed_out: bool
    """This is true if the time-out stopped it."""
    out_of_memory: bool
    """This is true if it passed its `memory_mib`, or a process was killed for lack of memory."""
    usage: Usage | None
    """This says what it took. It is `None` if it never began, or its sandbox ended under it."""
    failure: VmpoolError | None
    """This error kept it from being judged, and `exit_code` is then `None`. It is `None` otherwise."""
    denied: list[str]
    """The network policy blocked these destinations."""
    notes: list[str]
    """These are vmpool's own remarks, such as which limit was reached."""


class JobOutput(_Record):
    """This holds a job's output from an offset on.

    `exit_code` and the fields after it are set once the job has ended.
    """

    stdout: str
    """This is the text that was written to standard output."""
    stderr: str
    """This is the text that was written to standard error."""
    truncated: bool
    """This is true if some of the output was left out."""
    denied: list[str]
    """The network policy blocked these destinations since the sandbox's last result."""
    notes: list[str]
    """These are vmpool's own remarks, such as which limit was reached or where cut output is saved."""
    offset: int
    """The next read should start at this offset."""
    running: bool
    """This is true until the job ends."""
    exit_code: int | None
    """This is a command's exit status, or `None` while it runs."""
    timed_out: bool
    """This is true if the time-out stopped the work."""
    out_of_memory: bool
    """This is true if a process was killed for lack of memory."""
    value: str | None
    """This is the text of the cell's last expression, or `None` if it has no value."""
    displays: list[dict[str, str | bytes]]
    """These are the cell's rich outputs, each as `{MIME type: data}`. Images are bytes."""
    error: CellError | None
    """This says why the cell failed, and is `None` otherwise."""
    usage: Usage | None
    """This says what the work took. It is `None` from a sandbox that an older vmpool saved."""


class FileInfo(_Record):
    """This describes a file, a directory or a symbolic link in a sandbox."""

    name: str
    """This is the path relative to the listed directory. Bytes outside UTF-8 appear as in `os.listdir`."""
    path: str
    """This is the full path in the sandbox."""
    type: str
    """This is `file`, `directory`, `symlink` or `other`. A link is described, and never followed."""
    size: int
    """This is the size in bytes."""
    mode: int
    """These are the permission bits, such as `0o644`."""
    modified_at: float
    """The content last changed at this Unix time."""
    owner: str
    """This user owns the file."""
    group: str
    """This group owns the file."""
    link_target: str | None
    """A symbolic link points to this path. It is `None` for other types."""


class FileEvent(_Record):
    """This describes one change in a watched directory."""

    kind: str
    """This is `created`, `modified`, `attributes` or `removed`, or `overflow` if events were lost."""
    name: str
    """This is the path that changed, relative to the watched directory."""


class TemplateInfo(_Record):
    """This describes a template that a tenant has built."""

    name: str
    """`Client.create(template=...)` finds the template by this name."""
    tenant: str
    """This tenant owns the template."""
    created_at: float
    """The template was last built at this Unix time."""
    size: int
    """Its image has this many bytes, which count against its tenant's quota."""


class VolumeInfo(_Record):
    """This describes a volume."""

    name: str
    """`Client.create(volumes=...)` finds the volume by this name."""
    tenant: str
    """This tenant owns the volume."""
    created_at: float
    """The volume was made at this Unix time."""
    size: int
    """The volume counts this many bytes against its tenant's quota."""


class SnapshotInfo(_Record):
    """This describes a named snapshot, and the sandbox that it was taken from."""

    name: str
    """`Client.create(snapshot=...)` finds the snapshot by this name."""
    tenant: str
    """This tenant owns the snapshot."""
    created_at: float
    """The snapshot was taken at this Unix time."""
    size: int
    """The snapshot counts this many bytes against its tenant's quota."""
    in_use: bool
    """This is true while a pool or a starting sandbox uses the snapshot, which prevents its removal."""
    sandbox_id: str
    """This is the id of the original sandbox."""
    pool: str
    """The original came from this pool."""
    labels: dict[str, str]
    """The original had these labels."""
    template: str
    """The original started from this template."""
    runtime: str
    """The snapshot needs this runtime: `firecracker` or `gvisor`."""
    runtime_version: str
    """This version of the runtime saved it."""
    versions: dict[str, str]
    """These are the versions that the original ran on, as in `Sandbox.versions`."""
    memory_mib: int
    """The original had this much memory."""
    disk_mib: int
    """The original had this much disk."""


def with_usage(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a reply's fields with its usage as a `Usage`."""
    return {**fields, "usage": Usage(fields["usage"]) if fields.get("usage") else None}


def with_error(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a reply's fields with its usage, and its error as a `CellError`."""
    return {**with_usage(fields), "error": CellError(fields["error"]) if fields.get("error") else None}


def interleave(
    stdout: str, stderr: str, displays: list[dict[str, Any]], offsets: list[list[int]]
) -> list[tuple[str, Any]]:
    """Puts a cell's text and displays in order. Without offsets, from an older agent, displays come last."""
    found: list[tuple[str, Any]] = []
    start, ends = [0, 0], [len(stdout), len(stderr)]
    for index, display in enumerate([*displays, None]):
        end = offsets[index] if display and index < len(offsets) else ends
        found += [
            ("stdout", stdout[start[0] : end[0]]),
            ("stderr", stderr[start[1] : end[1]]),
            ("display", display),
        ]
        start = end
    return [(kind, data) for kind, data in found if data]


def cell_parser(wants_json: bool) -> Callable[[dict[str, Any]], CellResult]:
    """Returns what builds a `CellResult` from the daemon's reply."""

    def parse(fields: dict[str, Any]) -> CellResult:
        fields |= _parsed_json(fields["json"]) if wants_json and not fields["error"] else {"json": None}
        # An older daemon sends none of these.
        unset = {"earlier_output": "", "sandbox_id": "", "display_offsets": []}
        return CellResult({**unset, **with_error(fields)})

    return parse


def _parsed_json(text: str | None) -> dict[str, Any]:
    import json

    try:
        return {"json": json.loads(text or "")}
    except (ValueError, RecursionError):
        why = "it is larger than 32 MiB, or the cell exited early" if text is None else "it cannot be parsed"
        message = f"The cell's value did not arrive as JSON: {why}. Write it to a file."
        error = {"kind": "exception", "name": "ValueError", "message": message, "traceback": ""}
        return {"json": None, "error": {**error, "state_lost": False, "exit_code": 1}}


def job_output(fields: dict[str, Any]) -> JobOutput:
    """Builds a `JobOutput`, with defaults for the fields that the reply lacks."""
    unset: dict[str, Any] = {
        "exit_code": None,
        "timed_out": False,
        "out_of_memory": False,
        "value": None,
        "displays": [],
    }
    return JobOutput({**unset, **with_error(fields)})


def name_text(name: bytes) -> str:
    """Decodes a file's name as `os.listdir` does."""
    return name.decode(errors="surrogateescape")


def file_info(path: bytes, entry: list[Any]) -> FileInfo:
    """Builds a `FileInfo` from an entry of a listing."""
    name, *details, target = entry
    fields = dict(zip(("type", "size", "mode", "modified_at", "owner", "group"), details, strict=True))
    return FileInfo(
        {
            "name": name_text(name),
            "path": name_text(path),
            **fields,
            "link_target": target and name_text(target),
        }
    )
