"""Defines what callers may ask for. Every front's input passes one of these models."""

import enum
import posixpath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from guest_agent.layout import PROGRAM_FILES
from guest_agent.protocol import MAX_ITEMS, MAX_METADATA_BYTES
from vmpool import limits
from vmpool.errors import BadRequest
from vmpool.ids import without_secret
from vmpool.text import check_name, printable, size


def _check_size(count: int, limit: int, remedy: str = "") -> None:
    if count > limit:
        raise ValueError(f"it is larger than the limit of {size(limit)}{remedy}")


def bytes_up_to(limit: int, allow_nul: bool = False) -> BeforeValidator:
    """Returns a validator that takes text or bytes, and gives bytes."""

    def check(value: object) -> bytes:
        data = value.encode(errors="replace") if isinstance(value, str) else value
        if not isinstance(data, bytes):
            raise ValueError("it must be text or bytes")
        _check_size(len(data), limit, "; put large data in a file")
        if not allow_nul and b"\0" in data:
            raise ValueError("it holds a NUL character")
        return data

    return BeforeValidator(check)


def _check_env(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{printable(name, 40)!r} is empty, or has `=` in its name or a NUL character")
    _check_size(sum(len(f"{name}={value}".encode()) for name, value in env.items()), limits.MAX_ENV_BYTES)
    return env


def _check_argv(argv: list[bytes]) -> list[bytes]:
    if not argv[0]:
        raise ValueError("it names no program")
    _check_size(sum(map(len, argv)), limits.MAX_CODE_BYTES)
    return argv


def _check_metadata(metadata: dict[str, str]) -> dict[str, str]:
    _check_size(sum(len((name + value).encode()) for name, value in metadata.items()), MAX_METADATA_BYTES)
    return metadata


def _check_token_labels(labels: dict[str, str]) -> dict[str, str]:
    count = sum(len((name + value).encode()) for name, value in labels.items())
    _check_size(count, limits.MAX_TOKEN_LABEL_BYTES)
    return labels


def _check_relative(path: bytes) -> bytes:
    plain = posixpath.normpath(path)
    if plain.split(b"/")[0] in (b"", b".", b".."):
        raise ValueError(f"{printable(path, 60)} must be a path within the program's directory")
    return plain


def _check_files(files: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    _check_size(sum(len(data) for _, data in files), limits.MAX_STDIN_BYTES, "; write them to a sandbox")
    return files


def _check_mount_points(volumes: dict[str, str]) -> dict[str, str]:
    plain: dict[str, str] = {}
    for given, name in volumes.items():
        path, shown = "/" + posixpath.normpath(given).lstrip("/"), printable(given, 60)
        if not (given.startswith("/") and given.isprintable() and len(given.encode()) <= 255):
            raise ValueError(f"{shown} must be an absolute path of up to 255 bytes; write {{path: name}}")
        if path in ("/", "/etc") or path.split("/")[1] in ("proc", "sys", "dev", ".vmpool"):
            raise ValueError(f"a volume cannot be at {shown}, which the sandbox needs")
        if any(posixpath.commonpath([path, other]) in (path, other) for other in plain):
            raise ValueError(f"{shown} and another volume's path lie one inside the other")
        plain[path] = name
    return plain


_LANGUAGE_ALIASES = {
    **dict.fromkeys(("py", "py3", "python3", "ipython"), "python"),
    **dict.fromkeys(("js", "node", "nodejs", "node.js"), "javascript"),
    **dict.fromkeys(("sh", "shell"), "bash"),
    "ts": "typescript",
}


def _language(name: object) -> object:
    if not isinstance(name, str):
        return name
    plain = name.strip().lower()
    return _LANGUAGE_ALIASES.get(plain, plain)


class Log(enum.Enum):
    """Marks what the audit log keeps of a field. It keeps nothing of a field without a mark."""

    VALUE = enum.auto()
    PATH = enum.auto()
    CODE = enum.auto()
    """Its hash and its size."""
    ARGV = enum.auto()
    """As CODE, of the shell line that it amounts to."""
    SIZE = enum.auto()
    NAMES = enum.auto()
    """The keys of a map, and none of its values."""


T = TypeVar("T")
Logged = Annotated[T, Log.VALUE]
Name = Annotated[str, AfterValidator(check_name)]
SandboxId = Annotated[str, AfterValidator(without_secret)]
Source = Annotated[bytes, bytes_up_to(limits.MAX_CODE_BYTES)]
Input = Annotated[bytes, bytes_up_to(limits.MAX_STDIN_BYTES, allow_nul=True)]
GuestPath = Annotated[bytes, bytes_up_to(limits.MAX_PATH_BYTES)]
Env = Annotated[dict[str, str], Field(max_length=MAX_ITEMS), AfterValidator(_check_env)]
Word = Annotated[str, Field(min_length=1, max_length=128)]
ShortId = Annotated[Word, AfterValidator(without_secret)]
Labels = Annotated[dict[Word, Annotated[str, Field(max_length=1024)]], Field(max_length=limits.MAX_LABELS)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Timeout = Annotated[float, Field(ge=0, le=1e9)]
Count = Annotated[int, Field(ge=0, lt=1 << 62)]
MemoryMib = Annotated[Count, Field(ge=128)]
DiskMib = Annotated[Count, Field(ge=16)]
Volumes = Annotated[
    dict[str, Name], Field(max_length=limits.MAX_VOLUMES), AfterValidator(_check_mount_points)
]
Cells = Annotated[int, Field(ge=1, le=10_000)]
TerminalSize = Annotated[list[Cells], Field(min_length=2, max_length=2)]
Metadata = Annotated[dict[Word, str], Field(max_length=MAX_ITEMS), AfterValidator(_check_metadata)]
Rule = Annotated[str, Field(max_length=limits.MAX_RULE_CHARACTERS)]
RuleList = Annotated[list[Rule], Field(max_length=limits.MAX_RULES)]
OutputBytes = Annotated[int, Field(ge=0, le=limits.MAX_OUTPUT_BYTES)]
ProgramFile = Annotated[
    tuple[Annotated[GuestPath, AfterValidator(_check_relative)], Input], Field(strict=False)
]
CellFiles = Annotated[
    list[Annotated[tuple[GuestPath, Input], Field(strict=False)]],
    Field(max_length=limits.MAX_PROGRAM_FILES),
    AfterValidator(_check_files),
]
Language = Annotated[Literal["python", "javascript", "typescript", "bash"], BeforeValidator(_language)]
ProgramLanguage = Annotated[Literal["python", "javascript", "bash"], BeforeValidator(_language)]


class Request(BaseModel):
    """Is the base of all requests, and the request of a method that takes nothing."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @property
    def given(self) -> dict[str, Any]:
        """Gives the parameters as the caller sent them, to pass on to another node."""
        return self.model_dump(exclude_unset=True)


class Restoring(Request):
    """Holds the options of a start from a save."""

    from_disk: Logged[bool] = False
    accept_old_runtime: Logged[bool] = False


class Create(Restoring):
    """Asks for a sandbox that lasts."""

    pool: Logged[str | None] = None
    snapshot: Logged[str | None] = None
    template: Logged[Name | None] = None
    vcpus: Logged[Annotated[Count, Field(ge=1)] | None] = None
    memory_mib: Logged[MemoryMib | None] = None
    disk_mib: Logged[DiskMib | None] = None
    volumes: Logged[Volumes | None] = None
    env: Annotated[Env | None, Log.NAMES] = None
    labels: Logged[Labels | None] = None
    idle_timeout_s: Seconds | None = None
    max_lifetime_s: Seconds | None = None
    allow: Logged[RuleList | None] = None
    deny: Logged[RuleList | None] = None
    tied: bool = False
    """Ends the sandbox with the caller's connection, and not for being idle. It serves a single run."""
    once: Logged[bool] = False
    """Makes one for a batch's programs, which holds nothing to keep and so is never paused."""
    term_s: Logged[Timeout | None] = None
    key: Logged[bool] = False
    min_vcpus: Count = 0
    min_memory_mib: Count = 0
    # As in a lease.
    pauses_at_deadline: bool = False
    keys_wake: bool = False
    public_ports: Logged[bool] = False
    wants_sudo: Logged[bool] = False
    alias: Logged[Word | None] = None

    @property
    def may_need_variant(self) -> bool:
        """Tells whether it names a template, a size or a volume."""
        sizes = (self.vcpus, self.memory_mib, self.disk_mib, self.min_vcpus, self.min_memory_mib)
        return bool(self.template or self.volumes) or any(sizes)


class OnPool(Request):
    """Names a pool, or leaves the choice to the daemon."""

    pool: Logged[str | None] = None


class Filter(Request):
    """Selects sandboxes by tenant and labels."""

    tenant: Logged[str | None] = None
    labels: Logged[Labels | None] = None

    def matches(self, tenant: str, labels: dict[str, str]) -> bool:
        """Tells whether a sandbox of this tenant, with these labels, is selected."""
        return self.tenant in (None, tenant) and (self.labels or {}).items() <= labels.items()


class FindInAudit(Filter):
    """Asks for the latest sandboxes in the audit log that a filter selects."""

    most: Annotated[int, Field(ge=1, le=limits.MAX_FOUND)] = 1000


class Quarantine(Filter):
    """Names the sandboxes to quarantine, or selects them."""

    sandboxes: Logged[list[ShortId] | None] = None
    reason: Logged[Annotated[str, Field(min_length=1, max_length=500)]] = "an operator asked for it"


class Baseline(Request):
    """Names the template whose baseline is wanted."""

    name: Logged[Name]
    relearn: Logged[bool] = False


class Grant(Request):
    """Says what a new token may do."""

    sandbox: Logged[ShortId | None] = None
    labels: Logged[Annotated[Labels, AfterValidator(_check_token_labels)] | None] = None
    pools: Logged[Annotated[list[Name], Field(min_length=1, max_length=1000)] | None] = None
    ttl_s: Logged[Seconds | None] = None


class NewToken(Grant):
    """Asks for a named token."""

    name: Logged[str]
    tenant: Logged[str | None] = None
    admin: Logged[bool] = False
    may_list: Logged[bool] = False
    may_build: Logged[bool] = False
    metrics_only: Logged[bool] = False


class OnToken(Request):
    """Names a token by its text."""

    token: Annotated[str, Field(max_length=256)]


class Stop(Request):
    """Asks the daemon to end."""

    pause: Logged[bool] = True


class Drain(Request):
    """Asks the daemon to take no new sandboxes, or to take them again."""

    wait_s: Annotated[float, Field(ge=0, le=1e9)] = 0
    cancel: Logged[bool] = False


class OnSandbox(Request):
    """Names a sandbox."""

    sandbox: Logged[SandboxId]


class Kill(OnSandbox):
    """Asks that a sandbox end. A caller that did not pick it by hand spares those that must be kept."""

    spare_paused: Logged[bool] = False
    """One that a user paused, and has made no call on since."""
    spare_evidence: Logged[bool] = False


class Extend(OnSandbox):
    """Asks that a sandbox last longer."""

    seconds: Logged[Seconds]


class SetTimeout(OnSandbox):
    """Gives a sandbox a time-out that starts now."""

    term_s: Logged[Timeout]


class Connect(SetTimeout):
    """Asks for a key to a sandbox."""

    from_disk: Logged[bool] = False


class Resume(OnSandbox, Restoring):
    """Asks for a paused sandbox to run again."""


class Fork(OnSandbox):
    """Asks for copies of a sandbox."""

    count: Logged[Annotated[int, Field(ge=1, le=limits.MAX_FORKS)]] = 1
    term_s: Logged[Timeout | None] = None
    key: Logged[bool] = False


class Snapshot(OnSandbox):
    """Asks that a sandbox be saved under a name."""

    name: Logged[Name]


class Named(Request):
    """Names a snapshot, a template or a token."""

    name: Logged[Annotated[str, Field(max_length=256)]]


class SetNetwork(OnSandbox):
    """Gives a sandbox new rules. A list that is not given is kept."""

    reset: Logged[bool] = False
    """Makes a list that is not given the pool's, and from an admin lifts a cut."""
    keep_cut: bool = False
    allow: Logged[RuleList | None] = None
    deny: Logged[RuleList | None] = None


class OnPort(OnSandbox):
    """Names a sandbox's port."""

    port: Logged[Annotated[int, Field(ge=1, le=65535)]]


class Collecting(Request):
    """Says how a call's output is kept."""

    max_output_bytes: OutputBytes | None = None
    stream: bool = False
    image_bytes: Count | None = None


class Run(Collecting):
    """Holds what cells and commands share."""

    sandbox: Logged[SandboxId | None] = None
    """None stands for a fresh sandbox of `pool`, used once."""
    pool: Logged[str | None] = None
    allow: Logged[RuleList | None] = None
    deny: Logged[RuleList | None] = None
    labels: Logged[Labels | None] = None
    files: CellFiles | None = None
    """Are written before the work begins."""
    keep_if_cut_s: Seconds | None = None
    """Keeps a fresh sandbox for so long, if its output was cut or its work goes on."""
    wait_s: Timeout | None = None
    """Work that takes longer goes on as a job, if the sandbox's agent can do that."""
    env: Annotated[Env | None, Log.NAMES] = None
    timeout_s: Seconds | None = None
    background: Logged[bool] = False


class RunCode(Run):
    """Asks for a cell to run."""

    code: Annotated[Source, Log.CODE]
    language: Logged[Language] = "python"
    context: Logged[Word | None] = None
    must_exist: bool = False
    as_json: bool = False
    extracts: bool = False
    """Also streams the cell's number as it begins, and each display with the data behind it."""


class RunCommand(Run):
    """Asks for a shell script to run."""

    command: Annotated[Source, Log.CODE]
    cwd: Annotated[GuestPath | None, Log.PATH] = None
    user: Logged[Word | None] = None
    stdin: Annotated[Input | None, Log.SIZE] = None
    open_stdin: bool = False
    terminal: TerminalSize | None = None


class Batch(Request):
    """Holds what a batch's programs share."""

    pool: Logged[str | None] = None
    labels: Logged[Labels | None] = None
    max_output_bytes: OutputBytes | None = None


class PlanBatch(Batch):
    """Asks whether a batch can run, and how many of its programs at once."""

    isolation: Literal["sandbox", "process"]


class RunProgram(Batch):
    """Asks for a verdict on a program."""

    sandbox: Logged[SandboxId | None] = None
    """None stands for a fresh sandbox of `pool`."""
    code: Annotated[Source, Log.CODE]
    language: Logged[ProgramLanguage] = "python"
    files: Annotated[list[ProgramFile], Field(max_length=limits.MAX_PROGRAM_FILES)] = []
    stdin: Annotated[Input, Log.SIZE] = b""
    env: Annotated[Env | None, Log.NAMES] = None
    timeout_s: Seconds = 10
    memory_mib: Annotated[int, Field(ge=1, le=1 << 30)] | None = None

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        _check_size(len(self.stdin) + sum(len(data) for _, data in self.files), limits.MAX_STDIN_BYTES)
        script = PROGRAM_FILES[self.language]
        if any(path.split(b"/")[0] == script.encode() for path, _ in self.files):
            raise ValueError(f"{script} is the name of the program itself; give the file another")
        return self


class StartProcess(OnSandbox):
    """Asks for a program to start, with no shell."""

    argv: Annotated[list[Source], Field(min_length=1, max_length=1000), AfterValidator(_check_argv), Log.ARGV]
    env: Annotated[Env | None, Log.NAMES] = None
    cwd: Annotated[GuestPath | None, Log.PATH] = None
    user: Logged[Word | None] = None
    open_stdin: bool = False
    terminal: TerminalSize | None = None
    tag: Word | None = None
    timeout_s: Seconds | None = None


class OnContext(OnSandbox):
    """Names an interpreter."""

    language: Logged[Language] = "python"
    context: Logged[Word]
    must_exist: bool = False


class OpenContext(OnContext):
    """Asks for a new interpreter."""

    cwd: Annotated[GuestPath | None, Log.PATH] = None


class OnJob(OnSandbox):
    """Names a job. A command that runs can be named by its pid or tag instead."""

    job: Logged[Count | None] = None
    pid: Logged[Count | None] = None
    tag: Word | None = None


class ReadJob(OnJob, Collecting):
    """Asks for a job's output."""

    offset: Count | Literal["unread"] = 0
    wait_s: Annotated[float, Field(ge=0, le=1e9)] | None = None
    until_output: bool = False


class SignalJob(OnJob):
    """Sends a job a signal."""

    signal: Logged[Annotated[int, Field(ge=1, le=64)]]


class WriteJob(OnJob):
    """Gives a job input."""

    data: Annotated[Input, Log.SIZE]
    close: bool = False


class ResizeJob(OnJob):
    """Gives a job's terminal a new size."""

    columns: Cells
    rows: Cells


class OnPath(OnSandbox):
    """Names a path in a sandbox."""

    path: Annotated[GuestPath, Log.PATH]
    user: Logged[Word | None] = None
    timeout_s: Seconds | None = None
    privileged: Logged[bool] = False
    """With root's permissions, where the sandbox has sudo. What is made belongs to the user."""
    details: bool = False


class ReadFile(OnPath):
    """Asks for a file's content."""

    offset: Count = 0
    length: Count | None = None
    max_bytes: Annotated[int, Field(ge=0, le=limits.MAX_FILE_BYTES)] = limits.MAX_FILE_BYTES


class WriteFile(OnPath):
    """Announces an upload."""

    mode: Logged[Annotated[int, Field(ge=0, le=0o7777)] | None] = None
    size: Logged[Count | None] = None
    metadata: Metadata | None = None


class MakeDirectory(OnPath):
    """Asks for a new directory."""

    must_be_new: bool = False


class ListFiles(OnPath):
    """Asks for a directory's entries."""

    recursive: Logged[bool] = False
    depth: Annotated[int, Field(ge=1, lt=1 << 62)] = 1
    first: Annotated[int, Field(ge=1, le=limits.MAX_ENTRIES)] | None = None


class Recursive(OnPath):
    """Names a path, and says whether all below it is meant too."""

    recursive: Logged[bool] = False


class Watch(Recursive):
    """Asks for the changes in a directory."""

    with_entries: bool = False


class Move(OnPath):
    """Asks for a path to move."""

    destination: Annotated[GuestPath, Log.PATH]


class MakeSymlink(OnPath):
    """Asks for a symbolic link."""

    target: Annotated[GuestPath, Log.PATH]


M = TypeVar("M", bound=BaseModel)


def parse(request_type: type[M], parameters: Any) -> M:
    """Validates parameters, and raises BadRequest with the first problem."""
    try:
        return request_type.model_validate(parameters)
    except ValidationError as error:
        raise explained(error) from None


def explained(error: ValidationError) -> BadRequest:
    """Words a validation's first problem for the caller."""
    problem = error.errors(include_input=False)[0]
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return BadRequest(f"Bad {printable('.'.join(map(str, problem['loc'])), 80) or 'request'}: {reason}.")
