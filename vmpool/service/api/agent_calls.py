"""Holds what the handlers that call a sandbox's agent have in common."""

from dataclasses import dataclass
from typing import Any

from vmpool import deadlines
from vmpool.agent.link import OnOutput
from vmpool.agent.replies import JobInfo
from vmpool.config import LiveConfig
from vmpool.errors import BadRequest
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

    async def _ask(
        self,
        context: Context,
        sandbox_id: str,
        reply_type: type[R],
        kind: str,
        arguments: dict[str, Any],
        data: bytes = b"",
        on_output: OnOutput | None = None,
    ) -> R:
        """Makes the request's one call to an agent. Its time-out is by default that for no user code."""
        sandbox = await self.manager.use(context.caller, sandbox_id)
        arguments = {"timeout_s": deadlines.RUNTIME_CALL_S, **arguments}
        return await sandbox.call(context.call_id, reply_type, kind, arguments, data, on_output=on_output)

    def _timeout_s(self, wanted: float | None) -> float:
        limits = self.config.now.limits
        if wanted and wanted > limits.max_timeout_s:
            raise BadRequest(f"timeout_s may be at most {limits.max_timeout_s:g} (limits.max_timeout_s).")
        return wanted or limits.timeout_s

    async def _start_job(self, context: Context, sandbox_id: str, work: object, source: bytes) -> JobSummary:
        arguments = {"work": work, "source_bytes": len(source)}
        return results.job_summary(
            await self._ask(context, sandbox_id, JobInfo, "job.start", arguments, source)
        )


@dataclass(frozen=True)
class WorkHandlers(AgentHandlers):
    """Is the base of the handlers that run users' code, or return its results."""

    gateway: GatewayClient
    monitor: MonitorClient

    async def _add_notes(
        self, context: Context, sandbox: Sandbox, result: WorkResult, message: str = ""
    ) -> None:
        """Adds what the daemon knows and the agent does not. `message` is that of the work's error."""
        if context.call_id.start:
            result["truncated"] = True
            result["notes"].append("The daemon restarted, so the start of the output was only streamed.")
        result["notes"] += dict.fromkeys(sandbox.pending_notes)
        sandbox.pending_notes.clear()
        if denials := await self.gateway.take_denials(sandbox):
            allowed = self.gateway.policies.allowed(sandbox.lease)
            result["denied"] = list(denials)
            result["notes"].insert(0, results.denial_note(denials, allowed, sandbox.lease.cut))
        elif not sandbox.origin.capabilities.guest_address and results.found_no_route(result, message):
            result["notes"].insert(0, results.proxy_note(self.gateway.policies.allowed(sandbox.lease)))
