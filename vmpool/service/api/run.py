"""Runs cells and commands, and manages the interpreters that cells run in."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from guest_agent.preload import begins_by_importing_pandas
from vmpool.agent.arguments import Work
from vmpool.agent.replies import ContextInfo, ContextList, Reply, WorkReply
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
        if request.language == "bash" and not request.context:
            return await self._run(context, request, Work(kind="command"), request.code, results.bash_result)
        work = Work(kind="cell", language=request.language, context=request.context)
        work["image_bytes"] = request.image_bytes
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
        kind = work.pop("kind")
        output = Collector(context, request, emit)
        is_one_shot = request.sandbox is None
        data = source + (getattr(request, "stdin", None) or b"")
        work["timeout_s"] = self._timeout_s(request.timeout_s)
        work["source_bytes"] = len(source)
        work["keep_bytes"] = output.limit
        work["stream"] = request.stream
        # Nobody could read the whole output in a sandbox that ends with the call.
        work["save"] = not request.stream and not (is_one_shot and not request.keep_if_cut_s)
        sandbox = await self._sandbox_for(context, request)
        try:
            self._complete(work, request, sandbox)
            reply = await sandbox.call(context.call_id, WorkReply, kind, work, data, on_output=output.add)
            self.burst_gate.note_demand()
            result = describe(reply, output, sandbox.lease, work["timeout_s"])
            await self._add_notes(context, sandbox, result, results.complaints_in(reply, output))
            if is_one_shot and request.keep_if_cut_s and result["truncated"] and sandbox.resident:
                await self.manager.update(sandbox, partial(_made_lasting, request.keep_if_cut_s))
                # It is kept for a while, and for good only if the caller comes back to it.
                sandbox.was_used = False
                sandbox.suspend_when_idle()
                result["sandbox_id"] = sandbox.id
            return result
        finally:
            if is_one_shot and sandbox.lease.once:
                cause = Cause("killed", "it was made for one call")
                context.after_reply(partial(self.manager.end, sandbox, cause))

    async def _sandbox_for(self, context: Context, request: requests.Run) -> Sandbox:
        if request.sandbox is None:
            fresh = requests.Create(**request.model_dump(include={"pool", "env", "allow", "deny"}))
            return await self.factory.create(
                context.caller, fresh, context.call_id, once=True, preloaded=_needs_pandas(request)
            )
        if request.allow is not None or request.deny is not None:
            raise BadRequest("allow and deny are for a fresh sandbox. Set this one's network instead.")
        return await self.manager.use(context.caller, request.sandbox)

    def _complete(self, work: Work, request: requests.Run, sandbox: Sandbox) -> None:
        """Checks that the sandbox may take work, and adds the variables."""
        self.monitor.check_observed(sandbox.lease.pool, sandbox.guest)
        work["sandbox_env"] = sandbox.lease.env
        if request.env and request.sandbox is not None:
            work["env"] = request.env


def _needs_pandas(request: requests.Run) -> bool:
    if not isinstance(request, requests.RunCode) or request.language != "python" or request.context:
        return False
    return begins_by_importing_pandas(request.code)


def _made_lasting(idle_timeout_s: float, lease: Lease) -> Lease:
    return replace(lease, once=False, idle_timeout_s=min(idle_timeout_s, lease.idle_timeout_s))
