"""Defines the tools that run code and manage sandboxes. Each tool's docstring is what the model reads."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Literal

from mcp.types import CallToolResult
from pydantic import Field, ValidationError

from vmpool.client.call import raw
from vmpool.errors import BadRequest
from vmpool.fronts.mcp import render
from vmpool.fronts.mcp.backend import Backend
from vmpool.limits import MAX_FORKS
from vmpool.policy.rules import in_words
from vmpool.rpc.requests import Run, RunCode, RunCommand, explained
from vmpool.rpc.results import CellResult, CommandResult, JobSummary

Timeout = Annotated[float, Field(gt=0)] | None

_KEEP_IF_CUT_S = 300
_JOB_WAIT_S = 45
"""Below the minute after which some clients give up on a call."""
_STOP_WAIT_S = 10


class RunTools:
    """Holds the tools for code, commands, jobs and sandboxes."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def run_code(
        self,
        code: str,
        language: Literal["python", "javascript", "bash"] = "python",
        sandbox_id: str | None = None,
        timeout_s: Timeout = None,
        background: bool = False,
    ) -> CallToolResult:
        """Run code in an isolated Linux sandbox, as in a notebook: the last expression's value, plots and
        images come back. Has numpy, pandas, matplotlib and Node.js. Network access is limited.
        {default_sandbox} Set background for anything that may take a minute.
        Example: {"code": "6 * 7"}"""
        async with self._sandbox(sandbox_id, background) as sandbox:
            request = RunCode(
                sandbox=sandbox,
                code=code.encode(errors="replace"),
                language=language,
                timeout_s=timeout_s,
                background=background,
                image_bytes=render.IMAGE_BYTES,
                max_output_bytes=render.STREAM_BYTES,
                keep_if_cut_s=_KEEP_IF_CUT_S,
            )
            return await self._run("run_code", request)

    async def run_command(
        self,
        command: str,
        sandbox_id: str | None = None,
        cwd: str | None = None,
        timeout_s: Timeout = None,
        background: bool = False,
    ) -> CallToolResult:
        """Run a script in a new bash, in the same sandbox as run_code. Set background for servers and
        long work. Example: {"command": "ls -l"}"""
        async with self._sandbox(sandbox_id, background) as sandbox:
            request = RunCommand(
                sandbox=sandbox,
                command=command.encode(errors="replace"),
                cwd=None if cwd is None else cwd.encode(errors="replace"),
                timeout_s=timeout_s,
                background=background,
                max_output_bytes=render.STREAM_BYTES,
                keep_if_cut_s=_KEEP_IF_CUT_S,
            )
            return await self._run("run_command", request)

    @asynccontextmanager
    async def _sandbox(self, sandbox_id: str | None, background: bool) -> AsyncIterator[str | None]:
        """Gives the sandbox that work is for, and words a request that is past a limit."""
        async with self._backend.sandbox(sandbox_id) as sandbox:
            if background and sandbox is None:
                raise BadRequest(
                    "A job needs a sandbox that lasts. Call create_sandbox, and pass its sandbox_id."
                )
            try:
                yield sandbox
            except ValidationError as error:
                raise explained(error) from None

    async def _run(self, method: str, request: Run) -> CallToolResult:
        call = raw(method, **request.model_dump(exclude_unset=True))
        if request.background:
            job: JobSummary = await self._backend.send(call)
            return render.text_result(
                f"Started job_id={request.sandbox}.{job['number']}. Use job to wait for its output."
            )
        result: CellResult | CommandResult = await self._backend.send(call)
        if request.sandbox is not None:
            return render.work_result(result)
        if kept := result.get("sandbox_id"):
            return render.work_result(
                result, f"This sandbox is kept for a few minutes, as sandbox_id={kept}."
            )
        return render.work_result(result, "This sandbox is gone. To keep state, use create_sandbox.")

    async def job(
        self, job_id: str, action: Literal["wait", "stop"] = "wait", offset: Annotated[int, Field(ge=0)] = 0
    ) -> CallToolResult:
        """Wait up to 45 s for a background job, or stop it. Gives its output from offset on.
        Example: {"job_id": "<job_id>"}"""
        sandbox_id, _, number = job_id.rpartition(".")
        if not (sandbox_id and number.isascii() and number.isdigit() and len(number) < 12):
            raise BadRequest("Bad job_id: pass the one that run_code or run_command gave, whole.")
        async with self._backend.sandbox(sandbox_id):
            job = {"sandbox": sandbox_id, "job": int(number)}
            if action == "stop":
                await self._backend.send(raw("job.stop", **job))
            wait_s = _STOP_WAIT_S if action == "stop" else _JOB_WAIT_S
            read = raw("job.read", **job, offset=offset, wait_s=wait_s, max_output_bytes=render.STREAM_BYTES)
            result = await self._backend.send(read)
        state = (
            f"Still running. Wait again with offset={result['offset']}."
            if result["running"]
            else "The job has ended."
        )
        return render.work_result(result, state)

    async def port_url(
        self, port: Annotated[int, Field(ge=1, le=65535)], sandbox_id: str | None = None
    ) -> CallToolResult:
        """Get a private URL at which the user can open a web server that runs in the sandbox.
        Example: {"port": 8000}"""
        async with self._backend.sandbox(sandbox_id) as sandbox:
            if sandbox is None:
                raise BadRequest(
                    "A URL needs a sandbox that lasts. Call create_sandbox, and pass its sandbox_id."
                )
            return render.text_result(await self._backend.send(raw("url", sandbox=sandbox, port=port)))

    async def create_sandbox(self, pool: str | None = None) -> CallToolResult:
        """Create a sandbox that keeps variables and files between calls, until it is killed.
        Example: {}"""
        info = await self._backend.send(raw("create", pool=pool))
        return render.text_result(
            f"sandbox_id={info['id']} (runtime {info['runtime']}). "
            f"It {'is paused' if info['pauses'] else 'expires'} after {info['idle_timeout_s']:g} s "
            f"without a call, and may reach {in_words(info['allow'])}."
        )

    async def fork_sandbox(
        self, sandbox_id: str, count: Annotated[int, Field(ge=1, le=MAX_FORKS)] = 1
    ) -> CallToolResult:
        """Copy a sandbox with its variables, files and processes, to try several things from one state.
        Example: {"sandbox_id": "<sandbox_id>"}"""
        children = await self._backend.send(raw("fork", sandbox=sandbox_id, count=count))
        listing = "\n".join(f"sandbox_id={child['id']}" for child in children)
        return render.text_result(listing, *(f"[{note}]" for note in children[0].get("notes", ())))

    async def list_sandboxes(self) -> CallToolResult:
        """List your sandboxes.
        Example: {}"""
        found = await self._backend.list_sandboxes()
        lines = [f"sandbox_id={info['id']} pool={info['pool']} runtime={info['runtime']}" for info in found]
        return render.text_result("\n".join(lines) or "(none)")

    async def kill_sandbox(self, sandbox_id: str) -> CallToolResult:
        """Destroy a sandbox with its files.
        Example: {"sandbox_id": "<sandbox_id>"}"""
        await self._backend.send(raw("kill", sandbox=sandbox_id))
        return render.text_result("Killed.")
