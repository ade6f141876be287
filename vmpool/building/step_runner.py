"""Runs a build's steps in a sandbox, and reads the resulting files out of it."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from guest_agent.build_tools import ORDER_VARIABLE, UPLOAD
from guest_agent.layout import AGENT_PYTHON, APP_DIR
from vmpool import Sandbox
from vmpool.building.steps import Copy, MakeDirectory, Mount, Run, Step, Unmount
from vmpool.client import admin_calls
from vmpool.images.cache import Progress
from vmpool.text import printable

_TOOLS = " ".join([*AGENT_PYTHON, f"{APP_DIR}/guest_agent", "build"])
_SHOWN_LINES = 12
_SHOWN_BYTES = 8192
_LOOPBACK_URL = re.compile(r"://(?:[^/\s]*@)?(localhost|127(?:\.\d+){3}|\[::1\])(?![\w.-])(?::(\d+))?")


class StepFailed(Exception):
    """A step of a build failed in its sandbox."""


class BuildProgress(Progress, Protocol):
    """Also passes on what the steps print."""

    def output(self, stream: str, data: bytes) -> None:
        """Takes a piece of a step's `stdout` or `stderr`."""


@dataclass(frozen=True)
class StepRunner:
    """A runner works in one sandbox, with the agent's build tools."""

    box: Sandbox
    image: str
    """The one that the sandbox started from."""
    timeout_s: float
    progress: BuildProgress

    def run_step(self, step: Step, content: Path | None) -> None:
        """Runs one step. `content` is the tar file of what a COPY copies."""
        match step:
            case Run():
                self._run(step)
            case Mount():
                self._run_tool(["mount", step.target, step.is_tmpfs])
            case Unmount():
                self._run_tool(["unmount"])
            case MakeDirectory():
                self._run_tool(["make_directory", step.path, step.owner])
            case Copy():
                assert content
                self._upload(content)
                # The context's files become root's, and a stage's keep their owners.
                owner = step.owner or (None if step.source else "0:0")
                self._run_tool(["unpack", step.destination, owner, step.mode, step.opens_archives])

    def pack(self, patterns: list[str], target: Path) -> None:
        """Writes a tar file of what the patterns match."""
        self._export(["pack", patterns], target)

    def export_all(self, target: Path) -> None:
        """Writes a tar file of all files."""
        self._export(["export"], target)

    def begin_layers(self) -> None:
        """Takes note of the files as they are, for the first `export_layer`."""
        self._run_tool(["note_files"])

    def export_layer(self, target: Path) -> None:
        """Writes a layer: a tar file of the changes since the last one."""
        self._export(["export_layer"], target)

    def apply_layer(self, layer: Path) -> None:
        """Makes the changes that a layer holds."""
        self._upload(layer)
        self._run_tool(["apply_layer"])

    def _upload(self, archive: Path) -> None:
        with archive.open("rb") as file:
            self.box.write_file(UPLOAD, file, user="root")

    def _export(self, order: list[Any], target: Path) -> None:
        with target.open("wb") as file:
            self._run_tool(order, output=file)

    def _run(self, step: Run) -> None:
        if not step.has_network:
            self.box.set_network([])
        try:
            self._run_tool(["run", step.argv], user=step.user, cwd=step.workdir or "~", env=step.env)
        except StepFailed as error:
            raise StepFailed(f"{error}{_loopback_hint(step)}") from None
        if not step.has_network:
            self.box.set_network(reset=True)

    def _run_tool(
        self,
        order: list[Any],
        output: IO[bytes] | None = None,
        user: str = "root",
        cwd: str = "/",
        env: dict[str, str] | None = None,
    ) -> None:
        tail = bytearray()
        # The steps may have replaced the tool's output with an endless one.
        max_bytes = 2 * (os.path.getsize(self.image) + (self.box.disk_mib << 20))

        def take(stream: str, data: bytes) -> None:
            if output and stream == "stdout":
                if output.tell() > max_bytes:
                    raise StepFailed("it gave more than its disk can hold")
                output.write(data)
                self.progress.tick(f"{output.tell() >> 20} MiB")
            elif data:
                tail[:] = (tail + data)[-_SHOWN_BYTES:]
                self.progress.output(stream, data)

        call = admin_calls.stream_command(
            take,
            sandbox=self.box.id,
            command=_TOOLS,
            user=user,
            cwd=cwd,
            timeout_s=self.timeout_s,
            env={**(env or {}), ORDER_VARIABLE: json.dumps(order)},
            max_output_bytes=4096,
        )
        done = self.box._transport.send(call)
        if done["exit_code"]:
            hint = " Give the build more memory." if done["out_of_memory"] else ""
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
        f"The build's rules, from --allow or its pool, need host.internal{port} and 127.0.0.1{port}."
    )
