"""Provides the sandbox type `vmpool` to Inspect AI, which finds it by its entry point."""

import errno
import hashlib
import os
import shlex
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel

from vmpool import (
    AsyncClient,
    AsyncSandbox,
    BadRequest,
    CommandResult,
    FileError,
    SandboxGone,
    limits,
)
from vmpool.integrations.capacity import when_there_is_room

__all__ = ["VmpoolConfig", "VmpoolSandboxEnvironment"]

_OURS = {"framework": "inspect"}


class VmpoolConfig(BaseModel, frozen=True, extra="forbid"):
    """This says what each sample's sandbox is like. All but the last two are options of `Client.create`."""

    pool: str | None = None
    template: str | None = None
    vcpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    allow: tuple[str, ...] | None = None
    dockerfile: str | None = None
    """This is built as the template, with its folder as the context."""
    timeout_s: float = 3600
    """This stops a command for which Inspect names no time-out."""


@sandboxenv(name="vmpool")
class VmpoolSandboxEnvironment(SandboxEnvironment):
    """This is one sample's sandbox."""

    def __init__(self, client: AsyncClient, box: AsyncSandbox, timeout_s: float) -> None:
        super().__init__()
        self._client = client
        self._box = box
        self._timeout_s = timeout_s

    @classmethod
    def config_files(cls) -> list[str]:
        # With Compose files listed, Inspect passes them here to be refused, and does not just ignore them.
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return VmpoolConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        if (settings := _as_config(config)).dockerfile:
            await _build(settings)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings, client = _as_config(config), AsyncClient()
        try:
            box = await _create(client, settings, {**_OURS, "task": task_name})
        except BaseException:
            await client.close()
            raise
        return {"default": cls(client, box, settings.timeout_s)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            own = environment.as_type(cls)
            async with own._client:
                await own._box.kill()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient() as client:
            for box in [await client.get(id)] if id else await client.list(labels=_OURS):
                await box.kill()

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        argv = ["vmpool", "shell", *(["--user", user] if user else []), self._box.id]
        return SandboxConnection(type="vmpool", command=shlex.join(argv))

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        timeout_s = timeout or self._timeout_s
        stdin = input.encode() if isinstance(input, str) else input
        most_bytes = min(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, limits.MAX_OUTPUT_BYTES)
        options = {"cwd": cwd, "env": env, "timeout_s": timeout_s, "max_output_bytes": most_bytes}
        try:
            with _inspects_errors():
                done = await self._run(f"exec {shlex.join(cmd)}", stdin, user, options)
        except BadRequest as error:
            # Such as an unknown user or directory, for which Docker fails the command too.
            return ExecResult(success=False, returncode=1, stdout="", stderr=str(error))
        if done.timed_out:
            message = f"The command timed out after {timeout_s:g} s."
            raise SandboxTimeoutError(message, done.stdout + done.stderr, reason="command")
        if done.exit_code == 126 and f"{cmd[0]}: Permission denied" in done.stderr:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        if done.truncated:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit, done.stdout + done.stderr)
        return ExecResult(done.exit_code == 0, done.exit_code, done.stdout, done.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _inspects_errors(file):
            await self._box.write_file(file, contents, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        most_bytes = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _inspects_errors(file):
            content = await self._box.read_file(file, length=most_bytes + 1, user=user)
        if len(content) > most_bytes:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content

    async def _run(
        self, script: str, stdin: bytes | None, user: str | None, options: dict[str, Any]
    ) -> CommandResult:
        if len(stdin or b"") <= limits.MAX_STDIN_BYTES:
            return await self._box.run_command(script, stdin=stdin, user=user, **options)
        # More than a request can hold goes by way of a file.
        path = f"/tmp/.stdin-{uuid.uuid4().hex}"
        await self._box.write_file(path, stdin or b"", mode=0o600, user=user)
        try:
            return await self._box.run_command(f"{script} <{path}", user=user, **options)
        finally:
            with suppress(FileError):
                await self._box.remove(path, user=user)


@contextmanager
def _inspects_errors(path: str | None = None) -> Iterator[None]:
    """Raises the errors that Inspect shows to a model, and that do not end the sample."""
    try:
        yield
    except FileError as error:
        raise OSError(error.errno, os.strerror(error.errno), path) from error
    except SandboxGone as error:
        raise SandboxUnavailableError(str(error)) from error


def _as_config(config: SandboxEnvironmentConfigType | None) -> VmpoolConfig:
    if config is None or isinstance(config, VmpoolConfig):
        return config or VmpoolConfig()
    if isinstance(config, str) and is_dockerfile(config):
        return VmpoolConfig(dockerfile=config)
    if isinstance(config, str) and not config.endswith((".yaml", ".yml")):
        return VmpoolConfig(template=config)
    raise BadRequest("vmpool does not read Compose files. Give a Dockerfile, a template or a VmpoolConfig.")


def _template_for(dockerfile: str) -> str:
    # With the host, since a tenant's other machines may have another task at the same path.
    place = os.fsencode(f"{socket.gethostname()}:{os.path.abspath(dockerfile)}")
    return f"inspect-{hashlib.sha256(place).hexdigest()[:16]}"


async def _build(config: VmpoolConfig) -> None:
    """Builds a Dockerfile's template. That is quick if nothing changed since the last time."""
    assert config.dockerfile
    name, file = _template_for(config.dockerfile), Path(config.dockerfile)
    async with AsyncClient() as client:
        await when_there_is_room(partial(client.build_template, name, file, file.parent, pool=config.pool))


async def _create(client: AsyncClient, config: VmpoolConfig, labels: dict[str, str]) -> AsyncSandbox:
    options = config.model_dump(mode="json", exclude={"dockerfile", "timeout_s"})
    if config.dockerfile:
        options["template"] = _template_for(config.dockerfile)
    return await when_there_is_room(partial(client.create, **options, labels=labels))
