"""Provides an environment for Harbor: `--env vmpool.integrations.harbor:VmpoolEnvironment`."""

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.models.task.config import NetworkMode, NetworkPolicy

from vmpool import AsyncClient, AsyncSandbox, BadRequest, limits
from vmpool.integrations.capacity import when_there_is_room

__all__ = ["VmpoolEnvironment"]


class VmpoolEnvironment(BaseEnvironment):
    """This is one trial's sandbox. Harbor passes the options below from `--ek NAME=VALUE`.

    Args:
        pool: The pool to build and run in. Leave it out for the default pool.
        timeout_s: This stops a command for which Harbor names no time-out.
    """

    def __init__(
        self, *arguments: Any, pool: str | None = None, timeout_s: float = 3600, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._pool = pool
        self._timeout_s = timeout_s
        self._client = AsyncClient()
        self._started: AsyncSandbox | None = None

    @staticmethod
    def type() -> str:
        return "vmpool"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        kinds = (
            "hostnames",
            "wildcard_hostnames",
            "ipv4_addresses",
            "ipv6_addresses",
            "ipv4_cidrs",
            "ipv6_cidrs",
        )
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            **{f"network_allowlist_{kind}": True for kind in kinds},
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    def _validate_definition(self) -> None:
        if (self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise ValueError("vmpool does not read Compose files. Give the task a Dockerfile or an image.")
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    async def start(self, force_build: bool) -> None:
        cpus = self._effective_cpus
        create = partial(
            self._client.create,
            self._pool,
            template=await self._build(force_build),
            vcpus=cpus and int(cpus),
            memory_mib=self._effective_memory_mb,
            disk_mib=self._effective_storage_mb,
            allow=_rules_of(self.network_policy),
            labels={"framework": "harbor", "trial": self.session_id},
        )
        self._started = await when_there_is_room(create)
        if workdir := self.task_env_config.workdir:
            await self._box.make_directory(workdir, user="root")
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        try:
            if self._started:
                await (self._started.kill() if delete else self._started.pause())
        finally:
            self._started = None
            await self._client.close()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user, callback = self._resolve_user(user), self._output_callback()
        timeout_s = timeout_sec or self._timeout_s
        done = await self._box.run_command(
            command,
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env),
            user=None if user is None else str(user),
            timeout_s=timeout_s,
            max_output_bytes=limits.MAX_OUTPUT_BYTES,
            on_output=callback and (lambda stream, text: callback(text, stream)),
        )
        if done.timed_out:
            # As Harbor's own Docker environment does.
            raise RuntimeError(f"Command timed out after {timeout_s:g} seconds")
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        with Path(source_path).open("rb") as file:
            mode = os.fstat(file.fileno()).st_mode & 0o777
            await self._box.write_file(target_path, file, mode=mode, user="root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._box.upload_directory(source_dir, target_dir, user="root")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        # First, so that a missing file leaves no empty one here.
        await self._box.stat(source_path, user="root")
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        with Path(target_path).open("wb") as file:
            await self._box.download(source_path, file, user="root")

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._box.download_directory(source_dir, target_dir, user="root")

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        rules = _rules_of(network_policy)
        await self._box.set_network(rules, reset=rules is None)

    @property
    def _box(self) -> AsyncSandbox:
        if not self._started:
            raise RuntimeError("The environment is not running. Call `start` first.")
        return self._started

    async def _build(self, force_build: bool) -> str:
        """Builds the task's template, and returns its name. That is quick if nothing has changed."""
        directory, image = self.environment_dir, self.task_env_config.docker_image
        name = f"harbor-{hashlib.sha256(f'{self.environment_id} {image}'.encode()).hexdigest()[:32]}"
        source: tuple[Any, ...] = (directory / DOCKERFILE_NAME, directory)
        if should_use_prebuilt_docker_image(directory, docker_image=image, force_build=force_build):
            source = (f"FROM {image}",)
        build = partial(self._client.build_template, name, *source, pool=self._pool, no_cache=force_build)
        try:
            await when_there_is_room(
                partial(build, on_output=lambda _, text: self.logger.debug(text.rstrip()))
            )
        except BadRequest as error:
            raise SandboxBuildFailedError(str(error)) from error
        return name


def _rules_of(policy: NetworkPolicy) -> list[str] | None:
    """Returns a sandbox's `allow`. The public internet is as much of it as the pool allows."""
    if policy.network_mode == NetworkMode.PUBLIC:
        return None
    return list(policy.allowed_hosts) if policy.network_mode == NetworkMode.ALLOWLIST else []
