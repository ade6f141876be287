"""What callers may ask for. Every front's input passes one of these."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from guest_agent.protocol import MAX_ITEMS, MAX_METADATA_BYTES
from vmpool import limits
from vmpool.config.fields import Name
from vmpool.errors import BadRequest
from vmpool.text import printable, size


def _bytes_up_to(limit: int, allow_nul: bool = False) -> BeforeValidator:
    def check(value: object) -> bytes:
        data = value.encode(errors="replace") if isinstance(value, str) else value
        if not isinstance(data, bytes):
            raise ValueError("it must be text or bytes")
        if len(data) > limit:
            raise ValueError(f"it is larger than the limit of {size(limit)}; put large data in a file")
        if not allow_nul and b"\0" in data:
            raise ValueError("it holds a NUL character")
        return data

    return BeforeValidator(check)


def _check_env(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{printable(name, 40)!r} is empty, or has `=` in its name or a NUL character")
    if sum(len(f"{name}={value}".encode()) for name, value in env.items()) > limits.MAX_ENV_BYTES:
        raise ValueError(f"it is larger than the limit of {size(limits.MAX_ENV_BYTES)}")
    return env


def _check_argv(argv: list[bytes]) -> list[bytes]:
    if not argv[0]:
        raise ValueError("it names no program")
    if sum(map(len, argv)) > limits.MAX_CODE_BYTES:
        raise ValueError(f"it is larger than the limit of {size(limits.MAX_CODE_BYTES)}")
    return argv


def _check_metadata(metadata: dict[str, str]) -> dict[str, str]:
    if sum(len((name + value).encode()) for name, value in metadata.items()) > MAX_METADATA_BYTES:
        raise ValueError(f"it is larger than the limit of {size(MAX_METADATA_BYTES)}")
    return metadata


def _language(name: object) -> object:
    aliases = {"py": "python", "python3": "python", "js": "javascript", "node": "javascript", "sh": "bash"}
    return aliases.get(name.lower(), name.lower()) if isinstance(name, str) else name


Source = Annotated[bytes, _bytes_up_to(limits.MAX_CODE_BYTES)]
Input = Annotated[bytes, _bytes_up_to(limits.MAX_STDIN_BYTES, allow_nul=True)]
GuestPath = Annotated[bytes, _bytes_up_to(limits.MAX_PATH_BYTES)]
Env = Annotated[dict[str, str], Field(max_length=MAX_ITEMS), AfterValidator(_check_env)]
Word = Annotated[str, Field(min_length=1, max_length=128)]
Labels = Annotated[dict[Word, Annotated[str, Field(max_length=1024)]], Field(max_length=limits.MAX_LABELS)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Term = Annotated[float, Field(ge=0, le=1e9)]
Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Cells = Annotated[int, Field(ge=1, le=10_000)]
TerminalSize = Annotated[list[Cells], Field(min_length=2, max_length=2)]
Metadata = Annotated[dict[Word, str], Field(max_length=MAX_ITEMS), AfterValidator(_check_metadata)]
RuleList = Annotated[list[str], Field(max_length=limits.MAX_RULES)]
Language = Annotated[Literal["python", "javascript", "bash"], BeforeValidator(_language)]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Restoring(Request):
    from_disk: bool = False
    accept_old_runtime: bool = False


class Create(Restoring):
    pool: str | None = None
    snapshot: str | None = None
    env: Env | None = None
    labels: Labels | None = None
    idle_timeout_s: Seconds | None = None
    max_lifetime_s: Seconds | None = None
    allow: RuleList | None = None
    deny: RuleList | None = None
    tied: bool = False
    """Ends the sandbox with the caller's connection, and not for being idle."""
    term_s: Term | None = None
    key: bool = False
    min_vcpus: Count = 0
    min_memory_mib: Count = 0
    # As in a lease.
    pauses_at_deadline: bool = False
    keys_wake: bool = False
    public_ports: bool = False
    wants_sudo: bool = False
    alias: Word | None = None


class Filter(Request):
    tenant: str | None = None
    labels: Labels | None = None


class Quarantine(Filter):
    sandboxes: list[Word] | None = None
    reason: Annotated[str, Field(min_length=1, max_length=500)] = "an operator asked for it"


class Baseline(Request):
    name: Name
    relearn: bool = False


class Grant(Request):
    """What a new token may do."""

    sandbox: Word | None = None
    labels: Labels | None = None
    pools: Annotated[list[Name], Field(min_length=1, max_length=1000)] | None = None
    ttl_s: Seconds | None = None


class NewToken(Grant):
    name: str
    tenant: str | None = None
    admin: bool = False
    may_list: bool = False
    metrics_only: bool = False


class OnToken(Request):
    token: Annotated[str, Field(max_length=256)]


class Stop(Request):
    pause: bool = False


class Drain(Request):
    wait_s: Annotated[float, Field(ge=0, le=1e9)] = 0
    cancel: bool = False


class OnSandbox(Request):
    sandbox: str


class Extend(OnSandbox):
    seconds: Seconds


class SetTerm(OnSandbox):
    term_s: Term


class Connect(SetTerm):
    from_disk: bool = False


class Resume(OnSandbox, Restoring):
    pass


class Fork(OnSandbox):
    count: Annotated[int, Field(ge=1, le=limits.MAX_FORKS)] = 1
    term_s: Term | None = None
    key: bool = False


class Snapshot(OnSandbox):
    name: Name


class Named(Request):
    name: Annotated[str, Field(max_length=256)]


class SetNetwork(OnSandbox):
    allow: RuleList | None = None
    deny: RuleList | None = None


class OnPort(OnSandbox):
    port: Annotated[int, Field(ge=1, le=65535)]


class Collecting(Request):
    """How a call's output is kept."""

    max_output_bytes: Annotated[int, Field(ge=0, le=limits.MAX_OUTPUT_BYTES)] | None = None
    stream: bool = False
    image_bytes: Count | None = None


class Run(Collecting):
    sandbox: str | None = None
    """None stands for a fresh sandbox of `pool`, used once."""
    pool: str | None = None
    allow: RuleList | None = None
    deny: RuleList | None = None
    keep_if_cut_s: Seconds | None = None
    env: Env | None = None
    timeout_s: Seconds | None = None
    background: bool = False


class RunCode(Run):
    code: Source
    language: Language = "python"
    context: Word | None = None
    must_exist: bool = False
    extracts: bool = False
    """Also streams the cell's number as it begins, and each display with the data behind it."""


class RunCommand(Run):
    command: Source
    cwd: GuestPath | None = None
    user: Word | None = None
    stdin: Input | None = None
    open_stdin: bool = False
    terminal: TerminalSize | None = None


class StartProcess(OnSandbox):
    argv: Annotated[list[Source], Field(min_length=1, max_length=1000), AfterValidator(_check_argv)]
    env: Env | None = None
    cwd: GuestPath | None = None
    user: Word | None = None
    open_stdin: bool = False
    terminal: TerminalSize | None = None
    tag: Word | None = None
    timeout_s: Seconds | None = None


class OnContext(OnSandbox):
    language: Language = "python"
    context: Word
    must_exist: bool = False


class OpenContext(OnContext):
    cwd: GuestPath | None = None


class OnJob(OnSandbox):
    """A command that runs can be named by its pid or tag instead."""

    job: Count | None = None
    pid: Count | None = None
    tag: Word | None = None


class ReadJob(OnJob, Collecting):
    offset: Count = 0
    wait_s: Annotated[float, Field(ge=0, le=1e9)] | None = None
    until_output: bool = False


class SignalJob(OnJob):
    signal: Annotated[int, Field(ge=1, le=64)]


class WriteJob(OnJob):
    data: Input
    close: bool = False


class ResizeJob(OnJob):
    columns: Cells
    rows: Cells


class OnPath(OnSandbox):
    path: GuestPath
    user: Word | None = None
    timeout_s: Seconds | None = None
    privileged: bool = False
    """With root's permissions, where the sandbox has sudo. What is made belongs to the user."""
    details: bool = False


class ReadFile(OnPath):
    offset: Count = 0
    length: Count | None = None
    max_bytes: Annotated[int, Field(ge=0, le=limits.MAX_FILE_BYTES)] = limits.MAX_FILE_BYTES


class WriteFile(OnPath):
    mode: Annotated[int, Field(ge=0, le=0o7777)] | None = None
    size: Count | None = None
    metadata: Metadata | None = None


class MakeDirectory(OnPath):
    must_be_new: bool = False


class ListFiles(OnPath):
    recursive: bool = False
    depth: Annotated[int, Field(ge=1, lt=1 << 62)] = 1
    first: Annotated[int, Field(ge=1, le=limits.MAX_ENTRIES)] | None = None


class Recursive(OnPath):
    recursive: bool = False


class Watch(Recursive):
    with_entries: bool = False


class Move(OnPath):
    destination: GuestPath


class MakeSymlink(OnPath):
    target: GuestPath


M = TypeVar("M", bound=BaseModel)


def parse(request_type: type[M], parameters: Any) -> M:
    try:
        return request_type.model_validate(parameters)
    except ValidationError as error:
        raise explained(error) from None


def explained(error: ValidationError) -> BadRequest:
    problem = error.errors(include_input=False)[0]
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return BadRequest(f"Bad {printable('.'.join(map(str, problem['loc'])), 80) or 'request'}: {reason}.")
