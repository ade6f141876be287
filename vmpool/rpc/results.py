"""Types what the daemon returns for cells, commands and jobs. On the wire these are plain maps."""

from typing import Any, NotRequired, TypedDict


class Usage(TypedDict):
    """Says what a piece of work took, as the guest counted it."""

    wall_s: float
    cpu_s: float
    peak_memory_mib: float


class WorkResult(TypedDict):
    """Holds what the results of cells and commands share."""

    stdout: str
    stderr: str
    truncated: bool
    denied: list[str]
    notes: list[str]
    usage: Usage | None
    sandbox_id: NotRequired[str]
    kept: NotRequired[bool]
    """Whether a fresh sandbox outlasts its call."""


class CommandResult(WorkResult):
    """Says how a command ended."""

    exit_code: int | None
    timed_out: bool
    out_of_memory: bool


class ProgramResult(CommandResult):
    """Says how a program ended."""

    failure: list[Any] | None
    """The error that left it without a verdict, as `errors.to_wire` gives it."""
    reusable: bool
    """Whether its sandbox can take another program."""


class CellFailure(TypedDict):
    """Says why a cell failed."""

    kind: str
    name: str
    message: str
    traceback: str
    exit_code: int
    state_lost: bool


class CellResult(WorkResult):
    """Says how a cell ended."""

    value: str | None
    displays: list[dict[str, str | bytes]]
    display_offsets: list[list[int]]
    """For each display, how many characters of stdout and of stderr came before it."""
    earlier_output: str
    json: str | None
    error: CellFailure | None


class JobProgress(TypedDict):
    """Holds what a job's output has beside the fields of a cell's or a command's result."""

    job: int
    offset: int
    running: bool
    queued: bool
    """Whether it is a cell that waits for an earlier one."""
    events: list[tuple[str, bytes]]


class JobSummary(TypedDict):
    """Describes a background job."""

    number: int
    kind: str
    summary: str
    pid: int | None
    running: bool
