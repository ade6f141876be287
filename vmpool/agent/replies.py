"""Defines the shapes of the agent's results. Nothing from a guest goes further without passing one."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from guest_agent.protocol import ProtocolError, unpack
from vmpool.agent.link import AgentLink

Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Small = Annotated[int, Field(ge=-255, le=255)]


class Reply(BaseModel):
    """Checks a result strictly. Unknown fields are ignored, so that a later agent may add some."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Failure(Reply):
    """Says why an operation was not carried out."""

    failure: str
    message: str = ""
    errno: Small = 0
    cause: str = ""


class Death(Reply):
    """Gives the status with which an interpreter died."""

    status: Small


class CellFailure(Reply):
    """Says why a cell failed."""

    kind: Literal["exception", "exit", "out_of_memory"]
    name: str
    message: str
    exit_code: Small


class JobState(Reply):
    """Says how far a job's output was read, and how much of it was missed."""

    kind: Literal["cell", "command", "watch"]
    offset: Count
    missed: Count
    ended: bool
    number: Count = 0
    is_queued: bool = False


class WorkUsage(Reply):
    """Says what a piece of work took."""

    wall_s: Annotated[float, Field(ge=0, le=1e10)]
    cpu_s: Annotated[float, Field(ge=0, le=1e10)]
    peak_bytes: Count


class WorkReply(Reply):
    """Says how a cell or a command ended."""

    stopped: Literal["timeout", "cancelled"] | None = None
    out_of_memory: bool = False
    saved: dict[
        Literal["stdout", "stderr", "value", "traceback"],
        Annotated[tuple[str, Count, bool], Field(strict=False)],
    ] = {}
    exit_code: Small | None = None
    signal: Small = 0
    error: CellFailure | None = None
    has_value: bool = False
    death: Death | None = None
    earlier_death: Death | None = None
    never_started: bool = False
    displays_dropped: bool = False
    data_dropped: bool = False
    output_cut: bool = False
    later_output: str | None = None
    earlier_output: Annotated[str, Field(max_length=4096)] = ""
    stale_modules: bytes = b""
    display_offsets: list[Annotated[tuple[Count, Count], Field(strict=False)]] = []
    usage: WorkUsage | None = None


class ProgramReply(WorkReply):
    """Says how a program ended, and whether it left its sandbox fit for another."""

    reusable: bool = False


class JobRead(WorkReply):
    """Holds a job's state, and its result if it has ended."""

    job: JobState


class JobInfo(Reply):
    """Describes a job."""

    number: Count
    kind: Literal["cell", "command", "watch"]
    summary: bytes
    pid: Count | None
    running: bool


class JobList(Reply):
    """Lists a sandbox's jobs."""

    jobs: list[JobInfo]


class ContextInfo(Reply):
    """Describes a context."""

    language: Literal["python", "javascript", "typescript", "bash"]
    context: Annotated[str, Field(max_length=128)]
    cwd: Annotated[str, Field(max_length=8192)]


class ContextList(Reply):
    """Lists a sandbox's contexts."""

    contexts: list[ContextInfo]


class Usage(Reply):
    """Gives the guest's own count of its memory and disk."""

    memory_bytes: Count
    cache_bytes: Count
    disk_bytes: Count


_Bytes = Annotated[bytes, Field(strict=True)]
_Path = Annotated[bytes, Field(strict=True, max_length=8192)]
_Type = Literal["file", "directory", "symlink", "other"]
_Mode = Annotated[int, Field(ge=0, le=0o7777)]
_Time = Annotated[float, Field(allow_inf_nan=False)]
_Account = Annotated[str, Field(max_length=64)]
_Change = Literal["created", "modified", "removed", "renamed", "attributes", "overflow"]

# The name, type, size, mode, time of change, owner, group and link target.
Entry = Annotated[
    tuple[_Path, _Type, Count, _Mode, _Time, _Account, _Account, _Path | None], Field(strict=False)
]
# The same, then the type of what a link leads to, and metadata.
DetailedEntry = Annotated[
    tuple[_Path, _Type, Count, _Mode, _Time, _Account, _Account, _Path | None, _Type, dict[str, str]],
    Field(strict=False),
]


class ReadReply(Reply):
    """Gives the path and the size of a file that was read."""

    path: bytes
    size: Count


class WriteReply(Reply):
    """Gives the path of a file that was written."""

    path: bytes = b""


class StatReply(Reply):
    """Describes a file."""

    path: bytes
    entry: Entry


class DetailedStatReply(Reply):
    """Describes a file, with its metadata and the type of a link's target."""

    path: bytes
    entry: DetailedEntry


class ListReply(Reply):
    """Gives the path of a listed directory, and whether entries were left out."""

    path: bytes
    more: bool
    unreadable: list[bytes] = []
    """The first directories whose entries are missing, relative to `path`."""


ENTRIES: TypeAdapter[list[Any]] = TypeAdapter(list[Entry])
DETAILED_ENTRIES: TypeAdapter[list[Any]] = TypeAdapter(list[DetailedEntry])
EVENT: TypeAdapter[tuple[str, bytes]] = TypeAdapter(tuple[_Change, _Bytes])
DETAILED_EVENT: TypeAdapter[tuple[Any, ...]] = TypeAdapter(tuple[_Change, _Bytes, DetailedEntry | None])
FOLLOWED: TypeAdapter[tuple[int, bool]] = TypeAdapter(tuple[Annotated[int, Field(ge=0, lt=1 << 32)], bool])
"""A job's pid, and whether it has a terminal."""
PROCESS: TypeAdapter[tuple[Any, ...]] = TypeAdapter(
    tuple[Count, str | None, Annotated[list[_Bytes], Field(min_length=1)], dict[str, str], _Path | None]
)
"""The pid, tag, arguments, own variables and directory."""

R = TypeVar("R", bound=Reply)
T = TypeVar("T")


def parse(reply_type: type[R], result: dict[str, Any], link: AgentLink) -> R:
    """Validates a result. A malformed one ends the sandbox."""
    try:
        return reply_type.model_validate(result)
    except ValidationError:
        raise link.reject(ProtocolError("a malformed result")) from None


def parse_record(shape: TypeAdapter[T], data: bytes | int) -> T:
    """Decodes and validates an output record, or raises ProtocolError."""
    try:
        return shape.validate_python(unpack(data) if isinstance(data, bytes) else None)
    except ValidationError:
        raise ProtocolError("a malformed record") from None
