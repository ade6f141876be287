"""What calls give back."""

from typing import Any


class _Record:
    """Takes its fields from the daemon's reply. Lighter to import than a dataclass."""

    def __init__(self, fields: dict[str, Any]) -> None:
        vars(self).update({name: fields[name] for name in type(self).__annotations__})

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class CellError(_Record):
    kind: str
    """An open set: `exception`, `exit`, `timeout`, `cancelled`, `out_of_memory`, `interpreter_died`."""
    name: str
    message: str
    traceback: str
    state_lost: bool
    """Whether the interpreter was replaced, so that its variables are gone."""
    exit_code: int
    """The status that a program would have ended with."""


class CellResult(_Record):
    stdout: str
    stderr: str
    truncated: bool
    value: str | None
    """The text of the last expression."""
    displays: list[dict[str, str | bytes]]
    error: CellError | None
    denied: list[str]
    """The destinations that the network policy stopped since the sandbox's last result."""
    notes: list[str]
    """What vmpool has to add, such as the limit that was reached, or where cut output can be found."""


class CommandResult(_Record):
    stdout: str
    stderr: str
    truncated: bool
    exit_code: int
    """128 plus the signal's number, if one ended the shell."""
    timed_out: bool
    out_of_memory: bool
    denied: list[str]
    notes: list[str]


class JobOutput(_Record):
    """A job's output from an offset on. The fields after `running` are set once the job has ended."""

    stdout: str
    stderr: str
    truncated: bool
    denied: list[str]
    notes: list[str]
    offset: int
    """Where the next read should start."""
    running: bool
    exit_code: int | None
    timed_out: bool
    out_of_memory: bool
    value: str | None
    displays: list[dict[str, str | bytes]]
    error: CellError | None


class FileInfo(_Record):
    name: str
    """Relative to the directory that was listed. Bytes that are not UTF-8 appear as in `os.listdir`."""
    path: str
    type: str
    """`file`, `directory`, `symlink` or `other`. A link is described, never followed."""
    size: int
    mode: int
    modified_at: float
    owner: str
    group: str
    link_target: str | None


class FileEvent(_Record):
    kind: str
    """`created`, `modified`, `attributes` or `removed`; or `overflow`, when events were lost."""
    name: str
    """Relative to the watched directory."""


class SnapshotInfo(_Record):
    name: str
    tenant: str
    created_at: float
    size: int
    """The bytes that it counts against the quota."""
    in_use: bool
    sandbox_id: str
    """Of the sandbox that it was taken of, as are the fields below."""
    pool: str
    labels: dict[str, str]
    template: str
    runtime: str
    runtime_version: str
    versions: dict[str, str]
    memory_mib: int
    disk_mib: int


def with_error(fields: dict[str, Any]) -> dict[str, Any]:
    return {**fields, "error": CellError(fields["error"]) if fields.get("error") else None}


def job_output(fields: dict[str, Any]) -> JobOutput:
    unset: dict[str, Any] = {
        "exit_code": None,
        "timed_out": False,
        "out_of_memory": False,
        "value": None,
        "displays": [],
    }
    return JobOutput({**unset, **with_error(fields)})


def name_text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def file_info(path: bytes, entry: list[Any]) -> FileInfo:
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
