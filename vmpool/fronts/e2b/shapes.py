"""Types what the control routes take and give, under E2B's names. OpenAPI's schemas come from these."""

from datetime import datetime
from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from typing_extensions import TypedDict

from vmpool.limits import MAX_FORKS, MAX_RULES
from vmpool.text import printable

DEFAULT_TIMEOUT_S = 300


def _check_keeps_memory(keeps: bool | None) -> bool | None:
    if keeps is False:
        raise ValueError("a pause always saves the memory here; leave `keep_memory` out")
    return keeps


_INSTEAD = {
    "mcp": "MCP clients can use vmpool's own /mcp",
    "iam": "give a pool `secrets` instead",
    "rules": "give a pool `secrets` to have headers added to requests",
    "volumeMounts": "put shared files in a template, or use the volumes of vmpool's own client",
    "pausedRetentionSeconds": "the operator sets limits.max_paused_s",
    "dnsServers": "the operator sets network.resolvers",
    "egressProxy": "all traffic leaves through vmpool's own gateway",
    "httpsPorts": "serve plain HTTP inside the sandbox",
    **dict.fromkeys(("cpuCount", "memoryMB"), "a sandbox keeps the size of its pool"),
}

Timeout = Annotated[float, Field(ge=0, le=1e9, description="Seconds from now until the sandbox ends")]
Rules = Annotated[list[str], Field(max_length=MAX_RULES)]


class Body(BaseModel):
    """A field that vmpool lacks is refused, unless it asks for nothing."""

    model_config = ConfigDict(extra="allow", strict=True, json_schema_extra={"additionalProperties": False})

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value:
                instead = _INSTEAD.get(name, "see /openapi.json for those that it has")
                raise ValueError(f"vmpool does not have the option `{printable(name, 64)}`; {instead}")
        return self


class Egress(Body):
    """Narrows the pool's policy."""

    allowOut: Rules | None = Field(None, description="Addresses, ranges and names that denyOut leaves open")
    denyOut: Rules | None = Field(None, description="Addresses and ranges. 0.0.0.0/0 stands for everything")


class NewNetwork(Egress):
    allowPublicTraffic: bool | None = Field(None, description="If false, ports need the traffic token")
    exposeLocalhostPorts: Literal[True] | None = None
    maskRequestHost: Literal["localhost:${PORT}"] | None = None


class NetworkChange(Egress):
    allow_internet_access: bool | None = None


class AutoResume(Body):
    enabled: bool = False


class NewSandbox(Body):
    templateID: str = Field("base", description="A name from [e2b.templates], a pool or a snapshot")
    timeout: Timeout = DEFAULT_TIMEOUT_S
    metadata: dict[str, str] | None = Field(None, description="Its labels")
    envVars: dict[str, str] | None = None
    allow_internet_access: bool | None = Field(None, description="If false, only allowOut can be reached")
    network: NewNetwork | None = None
    autoPause: bool = Field(False, description="Pauses it at its time-out, and does not kill it")
    autoPauseMemory: Annotated[bool | None, AfterValidator(_check_keeps_memory)] = None
    autoResume: AutoResume | None = Field(None, description="Whether a call or a visit resumes it")
    cpuCount: int | None = Field(None, ge=1, description="Refused if the pool gives fewer")
    memoryMB: int | None = Field(None, ge=1, description="Refused if the pool gives less")
    secure: bool | None = Field(None, description="Ignored: every sandbox needs its access token")


class Connection(Body):
    timeout: Timeout = DEFAULT_TIMEOUT_S
    memory: bool = Field(True, description="If false, a paused sandbox boots from its disk (Firecracker)")


class NewTimeout(Body):
    timeout: Timeout


class Saving(Body):
    memory: bool = Field(True, description="Must be true")


class Pause(Saving):
    requireHealthyGuest: bool | None = Field(None, description="Ignored: it always holds")


class NewSnapshot(Saving):
    name: str | None = None


class NewForks(Body):
    count: int = Field(1, ge=1, le=MAX_FORKS)
    timeout: Timeout | None = None


class Paging(BaseModel):
    limit: int = Field(100, ge=1, description="At most 100 are given")
    nextToken: str | None = Field(None, description="The header X-Next-Token of the page before")


class SandboxQuery(Paging):
    metadata: str = Field("", description="A query string, such as `user=ann&app=chat`")
    state: Annotated[list[Literal["running", "paused"]], BeforeValidator(lambda text: text.split(","))] = [
        "running",
        "paused",
    ]
    template: str | None = None
    startedAfter: datetime | None = None
    order: Literal["asc", "desc"] = "desc"


class SnapshotQuery(Paging):
    sandboxID: str | None = None
    name: str | None = None


class Period(BaseModel):
    start: int = Field(0, description="Unix seconds")
    end: int | None = None


class Identity(TypedDict):
    sandboxID: str
    templateID: str
    alias: str
    clientID: str
    envdVersion: str
    domain: str


class Sandbox(Identity):
    envdAccessToken: Annotated[str, Field(description="Goes in X-Access-Token, to run code and reach files")]
    trafficAccessToken: Annotated[str, Field(description="Goes in E2B-Traffic-Access-Token, to reach ports")]


class Network(TypedDict):
    allowPublicTraffic: bool
    allowOut: NotRequired[list[str]]
    denyOut: NotRequired[list[str]]


class Lifecycle(TypedDict):
    onTimeout: Literal["kill", "pause"]
    autoResume: bool


class SandboxInfo(Identity):
    state: Literal["running", "paused"]
    startedAt: str
    endAt: str
    cpuCount: int
    memoryMB: int
    diskSizeMB: int
    metadata: dict[str, str]
    allowInternetAccess: bool
    network: Network
    lifecycle: Lifecycle
    pausedRetentionSeconds: int | None
    expiresAt: Annotated[str | None, Field(description="When it is removed if it stays paused")]


class Fork(TypedDict):
    sandbox: Sandbox


class Snapshot(TypedDict):
    snapshotID: str
    names: list[str]


class Template(TypedDict):
    templateID: str
    public: bool


class Sample(TypedDict):
    timestamp: str
    timestampUnix: int
    cpuCount: int
    cpuUsedPct: float
    memUsed: int
    memTotal: int
    memCache: int
    diskUsed: int
    diskTotal: int


class Error(TypedDict):
    code: int
    message: str


Shown = dict[str, Any]
"""A sandbox or a snapshot as the service describes it."""


class NewTemplate(Body):
    name: str | None = None
    alias: str | None = Field(None, description="Older SDKs send the name here")
    tags: list[str] | None = None
    cpuCount: int | None = Field(None, ge=1, description="What its sandboxes have at least")
    memoryMB: int | None = Field(None, ge=1, description="What its sandboxes have at least")


class AnnouncedBuild(Template):
    buildID: str
    names: list[str]
    aliases: list[str]
    tags: list[str]


class StartedBuild(TypedDict):
    buildID: str


class UploadLink(TypedDict):
    present: bool
    url: str


class BuildStep(Body):
    type: str = Field(description="RUN, COPY, ENV, WORKDIR or USER")
    args: list[str] = []
    filesHash: str | None = None
    force: bool | None = False
    forceUpload: bool | None = None
    resolveSymlinks: bool | None = None
    gzip: bool | None = None


class RegistryLogin(Body):
    type: Literal["registry"]
    username: str
    password: str


class TemplateRecipe(Body):
    fromImage: str | None = None
    fromTemplate: str | None = None
    fromImageRegistry: RegistryLogin | None = None
    steps: list[BuildStep] = []
    force: bool = False
    startCmd: str | None = None
    readyCmd: str | None = None


class BuildQuery(BaseModel):
    logsOffset: int = Field(0, ge=0, lt=1 << 62)


class LogEntry(TypedDict):
    timestamp: datetime
    level: str
    message: str


class BuildFailure(TypedDict):
    message: str


class BuildStatus(TypedDict):
    templateID: str
    buildID: str
    status: Literal["waiting", "building", "ready", "error"]
    logs: list[str]
    logEntries: list[LogEntry]
    reason: NotRequired[BuildFailure]
