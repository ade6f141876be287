"""Holds what the handlers that call a sandbox's agent have in common."""

from dataclasses import dataclass
from typing import Any

from vmpool.agent.link import OnOutput
from vmpool.agent.replies import JobInfo
from vmpool.config import LiveConfig
from vmpool.deadlines import RUNTIME_CALL_S
from vmpool.errors import BadRequest
from vmpool.rpc.requests import OnPath, OnSandbox
from vmpool.rpc.results import JobSummary, WorkResult
from vmpool.service.api import results
from vmpool.service.api.context import Context
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.sandboxes.sandbox import R, Sandbox
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.sidecars.monitor_client import MonitorClient


@dataclass(frozen=True)
class AgentHandlers:
    """Is the base of the handlers that call an agent."""

    config: LiveConfig
    manager: SandboxManager

    async def _relay(
        self,
        context: Context,
        request: OnSandbox,
        shape: type[R],
        output: OnOutput | None = None,
        **more: Any,
    ) -> R:
        """Passes a request on to the agent's operation of the same name, with `more` arguments."""
        sandbox = await self.manager.use(context.caller, request.sandbox)
        arguments = self._arguments(request) | more
        data = arguments.pop("data", b"")
        return await sandbox.call(context.call_id, shape, context.method, arguments, data, on_output=output)

    def _arguments(self, request: OnSandbox) -> dict[str, Any]:
        """Returns a request's fields. Only work on files may take as long as user code."""
        timeout_s = self._timeout_s(request.timeout_s) if isinstance(request, OnPath) else RUNTIME_CALL_S
        return request.model_dump(exclude={"sandbox"}) | {"timeout_s": timeout_s}

    def _timeout_s(self, wanted: float | None) -> float:
        limits = self.config.now.limits
        if wanted and wanted > limits.max_timeout_s:
            raise BadRequest(f"timeout_s may be at most {limits.max_timeout_s:g} (limits.max_timeout_s).")
        return wanted or limits.timeout_s

    async def _start_job(self, context: Context, sandbox: Sandbox, work: object, source: bytes) -> JobSummary:
        arguments = {"work": work, "source_bytes": len(source), "timeout_s": RUNTIME_CALL_S}
        job = await sandbox.call(context.call_id, JobInfo, "job.start", arguments, source)
        return results.job_summary(job)


@dataclass(frozen=True)
class WorkHandlers(AgentHandlers):
    """Is the base of the handlers that run users' code, or return its results."""

    gateway: GatewayClient
    monitor: MonitorClient

    async def _add_notes(
        self, context: Context, sandbox: Sandbox, result: WorkResult, complaints: str
    ) -> None:
        """Adds what the daemon knows and the agent does not."""
        if context.call_id.start:
            result["truncated"] = True
            result["notes"].append("The daemon restarted, so the start of the output was only streamed.")
        if denials := await self.gateway.take_denials(sandbox):
            allowed = self.gateway.policies.allowed(sandbox.lease)
            result["denied"] = list(denials)
            result["notes"].insert(0, results.denial_note(denials, allowed, sandbox.lease.cut))
        elif not sandbox.origin.capabilities.guest_address and results.found_no_route(complaints):
            result["notes"].insert(0, results.proxy_note(self.gateway.policies.allowed(sandbox.lease)))
        result["notes"] += sandbox.pending_notes
        sandbox.pending_notes = []
