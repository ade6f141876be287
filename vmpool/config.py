"""The configuration file: its keys, their defaults, and errors that name the key and the fix."""

import codecs
import difflib
import grp
import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from vmpool import paths
from vmpool.errors import HostError, host_error
from vmpool.text import printable

_MAX_FILE_BYTES = 1 << 20


def _absolute(path: str) -> str:
    path = os.path.expanduser(path)
    if not os.path.isabs(path) or "\0" in path:
        raise ValueError("give an absolute path")
    return path


def _name(name: str) -> str:
    if not (0 < len(name) <= 64 and name.isascii() and all(c.isalnum() or c in "-_." for c in name)):
        raise ValueError("use 1 to 64 letters, digits, hyphens, underscores and dots")
    return name


AbsolutePath = Annotated[str, AfterValidator(_absolute)]
Name = Annotated[str, AfterValidator(_name)]
Seconds = Annotated[float, Field(gt=0, le=10 * 365 * 86400)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise ValueError('write HOST:PORT, such as "127.0.0.1:7420"')
    return host.removeprefix("[").removesuffix("]"), int(port)


class ServerConfig(_Section):
    socket: AbsolutePath = Field(default_factory=paths.default_socket)
    socket_group: str | None = None
    listen: str | None = None
    allowed_hosts: list[str] = []
    allowed_origins: list[str] = []

    @field_validator("listen")
    @classmethod
    def _check_listen(cls, address: str) -> str:
        split_address(address)
        return address

    @field_validator("socket_group")
    @classmethod
    def _check_group(cls, group: str) -> str:
        try:
            grp.getgrnam(group)
        except KeyError:
            raise ValueError("no such group exists; create it with `groupadd`") from None
        return group


class PoolConfig(_Section):
    template: Literal["python", "data"] = "python"
    runtime: Literal["auto", "firecracker", "gvisor"] = "auto"
    min_ready: int = Field(default=2, ge=0, le=10_000)
    max_ready: int = Field(default=16, ge=0, le=10_000)
    vcpus: int = Field(default=1, ge=1, le=32)
    memory_mib: int = Field(default=512, ge=128, le=1 << 20)
    disk_mib: int = Field(default=1024, ge=16, le=1 << 22)
    max_processes: int = Field(default=256, ge=16, le=16_384)
    sudo: bool = False
    allow: list[str] = []
    secrets: list[str] = []

    @field_validator("allow", "secrets")
    @classmethod
    def _refuse_network(cls, names: list[str]) -> list[str]:
        if names:
            raise ValueError("sandboxes have no network in this version; leave the list empty")
        return names

    @model_validator(mode="before")
    @classmethod
    def _fit_ready_defaults(cls, table: Any) -> Any:
        """Setting one end of the range moves the default of the other end out of its way."""
        if isinstance(table, dict):
            low, high = table.get("min_ready"), table.get("max_ready")
            if isinstance(low, int) and high is None:
                return {**table, "max_ready": max(low, cls.model_fields["max_ready"].default)}
            if isinstance(high, int) and low is None:
                return {**table, "min_ready": max(0, min(high, cls.model_fields["min_ready"].default))}
        return table

    @model_validator(mode="after")
    def _check_ready(self) -> Self:
        if self.min_ready > self.max_ready:
            raise ValueError(f"min_ready ({self.min_ready}) must not be above max_ready ({self.max_ready})")
        return self


class LimitsConfig(_Section):
    max_sandboxes: int = Field(default=100, ge=1)
    max_waiting: int = Field(default=128, ge=1)
    claim_timeout_s: Seconds = 60
    idle_timeout_s: Seconds = 900
    max_lifetime_s: Seconds = 86400
    timeout_s: Seconds = 60
    max_timeout_s: Seconds = 3600

    @model_validator(mode="after")
    def _check_timeouts(self) -> Self:
        if self.timeout_s > self.max_timeout_s:
            raise ValueError(
                f"timeout_s ({self.timeout_s:g}) must not be above max_timeout_s ({self.max_timeout_s:g})"
            )
        return self


class FirecrackerConfig(_Section):
    binary: AbsolutePath | None = None
    jailer: AbsolutePath | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.binary is None) != (self.jailer is None):
            raise ValueError("set both binary and jailer, from one release, or neither")
        return self


class GvisorConfig(_Section):
    binary: AbsolutePath | None = None


class ImagesConfig(_Section):
    debian_mirror: str | None = None


class Config(_Section):
    server: ServerConfig = Field(default_factory=ServerConfig)
    pools: dict[Name, PoolConfig] = Field(default_factory=lambda: {"default": PoolConfig()}, min_length=1)
    limits: LimitsConfig = LimitsConfig()
    firecracker: FirecrackerConfig = FirecrackerConfig()
    gvisor: GvisorConfig = GvisorConfig()
    images: ImagesConfig = ImagesConfig()


def load_config(path: str | None = None) -> Config:
    """Reads `path`, or else the default file, which alone may be missing."""
    file = Path(path or paths.config_file())
    try:
        with file.open("rb") as stream:
            raw = stream.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        if path or os.environ.get("VMPOOL_CONFIG"):
            raise HostError(f"The configuration file {file} does not exist. Check the path.") from None
        return Config()
    except OSError as error:
        raise host_error(error, "read the configuration") from None
    if len(raw) > _MAX_FILE_BYTES:
        raise HostError(f"{file} is larger than 1 MiB, the limit for a configuration file. Check the path.")
    try:
        return Config.model_validate(tomllib.loads(_decode(raw)))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise HostError(f"{file}: line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise HostError(f"{file} is not valid TOML: {error}. Correct that line.") from None
    except ValidationError as error:
        problems = " ".join(_explain(dict(problem)) for problem in error.errors())
        raise HostError(f"{file}: {problems}") from None


def _decode(raw: bytes) -> str:
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")


def _explain(problem: dict[str, Any]) -> str:
    location = [str(part) for part in problem["loc"] if part != "[key]"]
    key = printable(".".join(location))
    if problem["type"] == "extra_forbidden":
        known = _keys_of(location[:-1])
        close = difflib.get_close_matches(location[-1].lower(), known, n=1)
        fix = f"Did you mean {close[0]}?" if close else f"The keys there are {', '.join(known)}."
        return f"{key} is not a known key. {fix}"
    if problem["type"] in ("model_type", "dict_type"):
        example = "pools.default" if location[0] == "pools" else key
        return f"{key} must be a table. Put its keys under a line such as [{example}]."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if isinstance(problem["input"], dict):
        return f"{key}: {reason}."
    return f"{key} is {printable(repr(problem['input']), 80)}: {reason}."


def _keys_of(table: list[str]) -> list[str]:
    if not table:
        return list(Config.model_fields)
    annotation = Config.model_fields[table[0]].annotation
    section: Any = (get_args(annotation) or (annotation,))[-1]
    return list(section.model_fields)
