"""Runs cells and commands, and manages the interpreters that cells run in."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

from guest_agent.preload import begins_by_importing_pandas
from vmpool.agent.arguments import Work
from vmpool.agent.call_id import CallId
from vmpool.agent.replies import ContextInfo, ContextList, JobRead, Reply, WorkReply
from vmpool.deadlines import RUNTIME_CALL_S
from vmpool.errors import BadRequest
from vmpool.guests.burst_gate import BurstGate
from vmpool.rpc import requests
from vmpool.rpc.results import CellResult, CommandResult, JobSummary
from vmpool.saved.lease import Lease
from vmpool.service.api import results
from vmpool.service.api.agent_calls import WorkHandlers
from vmpool.service.api.collector import Collector
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method, Route
from vmpool.service.lifecycle.create import SandboxFactory
from vmpool.service.sandboxes.sandbox import Cause, Sandbox

Result = TypeVar("Result", CellResult, CommandResult)
Describe = Callable[[WorkReply, Collector, Lease, float], Result]


@dataclass(frozen=True)
class RunHandlers(WorkHandlers):
    """Serves the methods that run code, in a sandbox that the caller names or in a fresh one."""

    factory: SandboxFactory
    burst_gate: BurstGate

    @Method("run_code", route=Route.PLACED)
    async def run_code(self, context: Context, request: requests.RunCode) -> CellResult | JobSummary:
        """Runs a cell, or starts it as a job."""
        if request.as_json and request.language == "bash":
            raise BadRequest("A cell in bash has no value to give as JSON. Parse its stdout.")
        if request.language == "bash" and not request.context:
            return await self._run(context, request, Work(kind="command"), request.code, results.bash_result)
        work = Work(kind="cell", language=request.language, context=request.context)
        work["image_bytes"] = request.image_bytes
        if request.as_json:
            work["json"] = True
        if request.must_exist:
            work["must_exist"] = True
        if request.background:
            work["timeout_s"] = self.config.now.limits.max_timeout_s
        elif request.extracts and request.stream:
            work["extracts"] = True
        return await self._run(context, request, work, request.code, results.cell_result)

    @Method("run_command", route=Route.PLACED)
    async def run_command(self, context: Context, request: requests.RunCommand) -> CommandResult | JobSummary:
        """Runs a shell script, or starts it as a job."""
        has_stdin = request.open_stdin or request.stdin is not None
        work = Work(cwd=request.cwd, user=request.user, terminal=request.terminal, stdin=has_stdin)
        work["kind"] = "command"
        return await self._run(context, request, work, request.command, results.command_result)

    @Method("context.open")
    async def open_context(self, context: Context, request: requests.OpenContext) -> dict[str, Any]:
        """Starts a named interpreter."""
        return (await self._relay(context, request, ContextInfo)).model_dump()

    @Method("context.list", audit=Audit.IF_FAILED)
    async def list_contexts(self, context: Context, request: requests.OnSandbox) -> list[dict[str, Any]]:
        """Lists the interpreters."""
        return [found.model_dump() for found in (await self._relay(context, request, ContextList)).contexts]

    @Method("context.restart")
    @Method("context.close")
    async def end_context(self, context: Context, request: requests.OnContext) -> None:
        """Ends an interpreter, and on a restart begins a new one."""
        await self._relay(context, request, Reply)

    async def _start(self, context: Context, request: requests.Run, work: Work, source: bytes) -> JobSummary:
        if request.timeout_s:
            work["timeout_s"] = self._timeout_s(request.timeout_s)
        if request.sandbox is None:
            raise BadRequest("Background work needs a sandbox that lasts. Create one first.")
        sandbox = await self._sandbox_for(context, request)
        self._complete(work, request, sandbox)
        return await self._start_job(context, sandbox, work, source)

    async def _run(
        self, context: Context, request: requests.Run, work: Work, source: bytes, describe: Describe[Result]
    ) -> Result | JobSummary:
        def emit(stream: str, event: Any) -> Awaitable[None] | None:
            # A caller who has seen output counts on picking the call up.
            self.manager.finish_start(sandbox)
            return context.emit(stream, event)

        if request.background:
            return await self._start(context, request, work, source)
        sandbox: Sandbox
        output = Collector(context, request, emit)
        is_one_shot = request.sandbox is None
        work["timeout_s"] = self._timeout_s(request.timeout_s)
        sandbox = await self._sandbox_for(context, request)
        try:
            self._complete(work, request, sandbox)
            if request.files and not sandbox.guest.link.has_begun(context.call_id):
                await _write_files(sandbox, request.files)
            reply = await self._call(context, request, sandbox, work, source, output)
            self.burst_gate.note_demand()
            result = describe(reply, output, sandbox.lease, work["timeout_s"])
            await self._add_notes(context, sandbox, result, results.complaints_in(reply, output))
            result["sandbox_id"] = sandbox.id
            goes_on = isinstance(reply, JobRead) and not reply.job.ended
            if (
                is_one_shot
                and request.keep_if_cut_s
                and (result["truncated"] or goes_on)
                and sandbox.resident
            ):
                await self.manager.update(sandbox, partial(_made_lasting, request.keep_if_cut_s))
                # It is kept for a while, and for good only if the caller comes back to it.
                sandbox.was_used = False
                sandbox.suspend_when_idle()
                result["kept"] = True
            if isinstance(reply, JobRead) and goes_on:
                progress = results.job_progress(reply, output, result)
                return cast(Result, {**result, **progress})
            return result
        finally:
            if is_one_shot and sandbox.lease.once:
                cause = Cause("killed", "it was made for one call")
                context.after_reply(partial(self.manager.end, sandbox, cause))

    async def _call(
        self,
        context: Context,
        request: requests.Run,
        sandbox: Sandbox,
        work: Work,
        source: bytes,
        output: Collector,
    ) -> WorkReply:
        """Has the agent do the work: as a job if the caller waits only for a while."""
        # Nobody could read the whole output in a sandbox that ends with the call.
        save = not request.stream and bool(request.sandbox or request.keep_if_cut_s)
        reading = {
            "source_bytes": len(source),
            "keep_bytes": output.limit,
            "stream": request.stream,
            "save": save,
        }
        if request.wait_s is None or not sandbox.guest.link.knows("job.start", "foreground"):
            kind, data = work.pop("kind"), source + (getattr(request, "stdin", None) or b"")
            return await sandbox.call(
                context.call_id, WorkReply, kind, {**work, **reading}, data, None, output.add
            )
        if work.get("stdin"):
            raise BadRequest("Work that may go on as a job takes no stdin. Start a job, and write to it.")
        work["timeout_s"] = request.timeout_s or self.config.now.limits.max_timeout_s
        waiting = {"offset": 0, "wait_s": request.wait_s, "timeout_s": request.wait_s + RUNTIME_CALL_S}
        arguments = {"work": work, "foreground": True, "readable": context.for_a_model, **reading, **waiting}
        return await sandbox.call(context.call_id, JobRead, "job.start", arguments, source, None, output.add)

    async def _sandbox_for(self, context: Context, request: requests.Run) -> Sandbox:
        if request.sandbox is None:
            fresh = requests.Create(**request.model_dump(include={"pool", "env", "allow", "deny", "labels"}))
            return await self.factory.create(
                context.caller, fresh, context.call_id, once=True, preloaded=_needs_pandas(request)
            )
        if request.allow is not None or request.deny is not None:
            raise BadRequest("allow and deny are for a fresh sandbox. Set this one's network instead.")
        if request.labels is not None:
            raise BadRequest("labels are for a fresh sandbox.")
        return await self.manager.use(context.caller, request.sandbox)

    def _complete(self, work: Work, request: requests.Run, sandbox: Sandbox) -> None:
        """Checks that the sandbox may take work, and adds the variables."""
        self.monitor.check_observed(sandbox.lease.pool, sandbox.guest)
        work["sandbox_env"] = sandbox.lease.variables
        if request.env and request.sandbox is not None:
            work["env"] = request.env


async def _write_files(sandbox: Sandbox, files: list[tuple[bytes, bytes]]) -> None:
    for path, data in files:
        arguments = {"path": path, "timeout_s": RUNTIME_CALL_S, "while_moving": True}
        await sandbox.call(CallId.new(), Reply, "file.write", arguments, data)


def _needs_pandas(request: requests.Run) -> bool:
    if not isinstance(request, requests.RunCode) or request.language != "python" or request.context:
        return False
    return begins_by_importing_pandas(request.code)


def _made_lasting(idle_timeout_s: float, lease: Lease) -> Lease:
    return replace(lease, once=False, idle_timeout_s=min(idle_timeout_s, lease.idle_timeout_s))
