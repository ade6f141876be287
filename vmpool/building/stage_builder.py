"""Starts a private daemon for one stage of a build, and runs the stage's steps in its sandbox."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from guest_agent.build_tools import ORDER_VARIABLE, UPLOAD
from guest_agent.layout import AGENT_PYTHON, APP_DIR
from vmpool import Client, Sandbox
from vmpool.building.steps import Copy, MakeDirectory, Mount, Run, Step, Unmount
from vmpool.client import admin_calls
from vmpool.config import Config
from vmpool.daemon.private import private_daemon
from vmpool.images.cache import Progress
from vmpool.images.templates import Template, Templates
from vmpool.text import printable

_TOOLS = " ".join([*AGENT_PYTHON, f"{APP_DIR}/guest_agent", "build"])
_STEP_S = 6 * 3600
_SHOWN_LINES = 12
_SHOWN_BYTES = 8192
_LOOPBACK_URL = re.compile(r"://(?:[^/\s]*@)?(localhost|127(?:\.\d+){3}|\[::1\])(?![\w.-])(?::(\d+))?")


class StepFailed(Exception):
    """A step of a build failed in its sandbox."""


@dataclass(frozen=True)
class Resources:
    """These are what a build's sandbox gets: its network allow list, memory and disk."""

    allow: list[str]
    memory_mib: int
    disk_mib: int


class StageBuilder:
    """A builder runs steps in sandboxes, and reads the resulting files out of them."""

    def __init__(self, config: Config, resources: Resources, scratch: Path, progress: Progress) -> None:
        self._config = config
        self._resources = resources
        self._scratch = scratch
        self._progress = progress

    @contextmanager
    def open(self, templates: Mapping[str, Template]) -> Iterator[Client]:
        """Runs a private daemon with a pool for each template, under the same name, and yields its client."""
        runtime = next(iter(self._config.pools.values())).runtime
        pool = {
            "runtime": runtime,
            "min_ready": 0,
            "max_ready": 0,
            "max_processes": 1024,
            "vcpus": min(4, len(os.sched_getaffinity(0))),
            **vars(self._resources),
        }
        settings = {
            "pools": {name: {**pool, "template": name} for name in templates},
            "limits": {"max_timeout_s": _STEP_S, "idle_timeout_s": _STEP_S},
            "monitor": {"enabled": False},
            "audit": {"enabled": False},
            **self._config.model_dump(include={"firecracker", "gvisor", "hosts", "network"}),
        }
        with tempfile.TemporaryDirectory(dir=self._scratch) as home:
            own = Templates(Path(home))
            own.images.mkdir(parents=True)
            for name, template in templates.items():
                (own.images / name).symlink_to(template.image)
                own.save(name, replace(template, image=name))
            with private_daemon(Path(home), settings) as daemon:
                yield daemon.client

    def run_step(self, box: Sandbox, step: Step, content: Path | None) -> None:
        """Runs one step in a sandbox. `content` is the tar file of what a COPY copies."""
        match step:
            case Run():
                self._run(box, step)
            case Mount():
                self._run_tool(box, ["mount", step.target, step.is_tmpfs])
            case Unmount():
                self._run_tool(box, ["unmount"])
            case MakeDirectory():
                self._run_tool(box, ["make_directory", step.path, step.owner])
            case Copy():
                assert content
                with content.open("rb") as file:
                    box.write_file(UPLOAD, file, user="root")
                # The context's files become root's, and a stage's keep their owners.
                owner = step.owner or (None if step.source else "0:0")
                self._run_tool(box, ["unpack", step.destination, owner, step.mode, step.opens_archives])

    def export_tar(self, box: Sandbox, base: Template, patterns: list[str] | None, target: Path) -> None:
        """Writes a tar file of what the patterns match in a sandbox of `base`.

        With None, it takes all files.
        """
        with target.open("wb") as file:
            order = ["export"] if patterns is None else ["pack", patterns]
            self._run_tool(box, order, output=file, base_bytes=os.path.getsize(base.image))

    def _run(self, box: Sandbox, step: Run) -> None:
        if not step.has_network:
            box.set_network([])
        try:
            self._run_tool(box, ["run", step.argv], user=step.user, cwd=step.workdir or "~", env=step.env)
        except StepFailed as error:
            raise StepFailed(f"{error}{_loopback_hint(step)}") from None
        if not step.has_network:
            box.set_network(reset=True)

    def _run_tool(
        self,
        box: Sandbox,
        order: list[Any],
        output: IO[bytes] | None = None,
        base_bytes: int = 0,
        user: str = "root",
        cwd: str | None = "/",
        env: dict[str, str] | None = None,
    ) -> None:
        tail = bytearray()
        # The steps may have replaced the tool's output with an endless one.
        max_bytes = 2 * (base_bytes + (self._resources.disk_mib << 20))

        def take(stream: str, data: bytes) -> None:
            if output and stream == "stdout":
                if output.tell() > max_bytes:
                    raise StepFailed("it gave more than its disk can hold")
                output.write(data)
                self._progress.tick(f"{output.tell() >> 20} MiB")
            elif data:
                tail[:] = (tail + data)[-_SHOWN_BYTES:]
                self._progress.tick(printable(bytes(tail).splitlines()[-1], 200))

        call = admin_calls.stream_command(
            take,
            sandbox=box.id,
            command=_TOOLS,
            user=user,
            cwd=cwd,
            timeout_s=_STEP_S,
            env={**(env or {}), ORDER_VARIABLE: json.dumps(order)},
            max_output_bytes=4096,
        )
        done = box._transport.send(call)
        if done["exit_code"]:
            hint = " Raise it with --memory-mib." if done["out_of_memory"] else ""
            last_lines = (printable(line, _SHOWN_BYTES) for line in bytes(tail).splitlines()[-_SHOWN_LINES:])
            said = "".join(f"\n  {line}" for line in (*last_lines, *done["notes"]))
            raise StepFailed(f"it ended with exit code {done['exit_code']}.{hint}{said}")


def _loopback_hint(step: Run) -> str:
    """Returns advice for a failed step that names a server on loopback, which is likely the host's."""
    found = _LOOPBACK_URL.search(" ".join([*step.argv, *step.env.values()]))
    if not found:
        return ""
    port = f":{found[2]}" if found[2] else ""
    return (
        f"\nIn a build, {found[1]} is the sandbox itself. To reach the host, add "
        '`"host.internal" = "127.0.0.1"` to `[network.addresses]` in the configuration, and use that name. '
        f"Give --allow host.internal{port} --allow 127.0.0.1{port}, with any other rules that are needed."
    )
