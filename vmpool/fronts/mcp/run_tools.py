"""Defines the tools that run code and follow jobs. Each tool's docstring is what the model reads."""

import os
import shlex
from typing import Annotated, Any, Literal

from mcp.types import CallToolResult
from pydantic import Field

from vmpool.client import file_calls
from vmpool.client.call import Call, raw
from vmpool.client.calls import SandboxAddress
from vmpool.deadlines import SCALE
from vmpool.errors import BadRequest, FileError
from vmpool.fronts.mcp import render
from vmpool.fronts.mcp.backend import Backend, lasting_sandbox
from vmpool.fronts.mcp.waiting import current_call
from vmpool.rpc.requests import Language
from vmpool.text import printable

Timeout = Annotated[float, Field(gt=0)] | None

_KEEP_S = 300
"""How long a fresh sandbox stays if its output was cut, or its work goes on."""
_LOOK_S = 10 * SCALE
_STOPPING_S = 10 * SCALE


class RunTools:
    """Holds the tools for code, commands and jobs."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def run_code(
        self,
        code: str,
        language: Language = "python",
        sandbox_id: str | None = None,
        context: str | None = None,
        timeout_s: Timeout = None,
        background: bool = False,
    ) -> CallToolResult:
        """Run code in an isolated Linux sandbox, as in a notebook: the last expression's value, plots and
        images come back. {default_sandbox} The default image has numpy, pandas, scipy, scikit-learn,
        matplotlib, seaborn, plotly, Pillow, pyarrow, openpyxl, XlsxWriter, xlrd, python-docx, pypdf,
        tabulate, Jinja2, requests, bs4, PyYAML, tqdm, pytest and CJK fonts. Network access is limited, so do
        not count on installing more. context names a separate interpreter. Slow work goes on as a job.
        Example: {"code": "6 * 7"}"""
        work = {"code": _encoded(code), "language": language, "context": context}
        return await self._run("run_code", work, sandbox_id, timeout_s, background)

    async def run_command(
        self,
        command: str,
        sandbox_id: str | None = None,
        cwd: str | None = None,
        context: str | None = None,
        timeout_s: Timeout = None,
        background: bool = False,
    ) -> CallToolResult:
        """Run a script in a new bash, in the same sandbox as run_code. With context, a shell of that name
        keeps its directory and variables between calls. The default image has git, gcc, make, patch, rg, jq,
        curl, wget, ss, tree, sqlite3, zip, node and npm. Set background for a server.
        Example: {"command": "ls -l"}"""
        work: dict[str, Any]
        if context is None:
            work = {"command": _encoded(command), "cwd": cwd and _encoded(cwd), "open_stdin": background}
            return await self._run("run_command", work, sandbox_id, timeout_s, background)
        script = f"cd -- {shlex.quote(cwd)} || return; {command}" if cwd else command
        work = {"code": _encoded(script), "language": "bash", "context": context}
        return await self._run("run_code", work, sandbox_id, timeout_s, background)

    async def _run(
        self, method: str, work: dict[str, Any], sandbox_id: str | None, timeout_s: Timeout, background: bool
    ) -> CallToolResult:
        work = {**work, "timeout_s": timeout_s, "image_bytes": render.IMAGE_BYTES}
        if background:
            async with lasting_sandbox(self._backend, sandbox_id) as box:
                job = await self._backend.send(raw(method, **work, sandbox=box.id, background=True))
            return render.text_result(f"Started job_id={box.id}.{job['number']}. Use job to see its output.")
        async with self._backend.sandbox(sandbox_id) as sandbox:
            wait_s = current_call.get().wait_s(timeout_s and timeout_s + _STOPPING_S)
            result = await self._collect(
                method, **work, sandbox=sandbox, wait_s=wait_s, keep_if_cut_s=_KEEP_S
            )
            if not (sandbox or result.get("kept")):
                return render.work_result(result, "This sandbox is gone. To keep state, use create_sandbox.")
            box = SandboxAddress(sandbox or result["sandbox_id"])
            notes = [] if sandbox else [f"This sandbox is kept for a few minutes, as sandbox_id={box.id}."]
            if result.get("running"):
                notes.append(_going_on(f"{box.id}.{result['job']}", result["queued"]))
            return await self._render(box, result, *notes)

    async def job(
        self,
        job_id: str | None = None,
        action: Literal["wait", "stop", "end_input"] = "wait",
        wait_s: Annotated[float, Field(ge=0)] | None = None,
        input: str | None = None,
        offset: Annotated[int, Field(ge=0)] | None = None,
        sandbox_id: str | None = None,
    ) -> CallToolResult:
        """Get a job's new output as soon as there is some, or with wait_s wait that long for its end. input
        is a line for a background command's stdin. offset=0 reads from the start. With no job_id, list the
        jobs. Example: {"job_id": "<job_id>"}"""
        if job_id is None:
            if action != "wait" or input is not None:
                raise BadRequest("Bad job_id: it is missing. Call job with no arguments to list the jobs.")
            return await self._list_jobs(sandbox_id)
        named, _, number = job_id.strip().rpartition(".")
        if not (number.isascii() and number.isdigit() and len(number) < 12):
            raise BadRequest("Bad job_id: pass the one that run_code or run_command gave, whole.")
        async with lasting_sandbox(self._backend, named or sandbox_id) as box:
            job = {"sandbox": box.id, "job": int(number)}
            if input is not None or action == "end_input":
                line = b"" if input is None else _encoded(input.removesuffix("\n") + "\n")
                await self._backend.send(raw("job.write", **job, data=line, close=action == "end_input"))
            if action == "stop":
                await self._backend.send(raw("job.stop", **job))
            result = await self._collect(
                "job.read",
                **job,
                offset="unread" if offset is None else offset,
                wait_s=current_call.get().wait_s(_LOOK_S if wait_s is None else wait_s),
                until_output=wait_s is None and action == "wait",
            )
            state = (
                f"Still running, at offset={result['offset']}." if result["running"] else "The job has ended."
            )
            return await self._render(box, result, state)

    async def _list_jobs(self, sandbox_id: str | None) -> CallToolResult:
        async with lasting_sandbox(self._backend, sandbox_id) as box:
            jobs = await self._backend.send(raw("job.list", sandbox=box.id))
        lines = [
            f"job_id={box.id}.{job['number']} {'running' if job['running'] else 'ended'}: "
            f"{printable(job['summary'], 80)}"
            for job in jobs
            if job["kind"] != "watch"
        ]
        return render.text_result("\n".join(lines) or "(none)")

    async def _collect(self, method: str, **parameters: Any) -> dict[str, Any]:
        """Makes a call that returns output, and notes its last line meanwhile."""
        call = current_call.get()

        def note_progress(_: str, line: bytes) -> None:
            call.last_line = printable(line, 200)

        parameters["max_output_bytes"] = render.STREAM_BYTES
        return await self._backend.send(Call(method, parameters, dict, note_progress))

    async def _render(self, box: SandboxAddress, result: dict[str, Any], *notes: str) -> CallToolResult:
        """Renders a result. Displays that do not fit are saved in the sandbox, as streams are."""
        if whole := render.displays_if_cut(result):
            path = f"/tmp/displays-{os.urandom(4).hex()}.txt"
            try:
                await self._backend.send(file_calls.write_file(box, path, whole))
                notes = (f"All of the displays' text is in the sandbox's file {path}.", *notes)
            except FileError as error:
                notes = (f"The displays' text could not be saved: {error}", *notes)
        return render.work_result(result, *notes)


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def _going_on(job_id: str, is_queued: bool) -> str:
    state = "It waits for an earlier cell in this context" if is_queued else "It is still running"
    return (
        f"{state}, and goes on as job_id={job_id}. Do not run it again. To wait for its result, call job "
        f'with that id and wait_s={current_call.get().usual_wait_s:.0f}; to stop it, with action="stop".'
    )
