"""Runs the programs of a batch. The client orders them; the daemon judges one at a time."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgpack

from vmpool import deadlines, errors
from vmpool.agent.call_id import CallId
from vmpool.agent.replies import ProgramReply, Reply
from vmpool.errors import BadRequest, HostError, SandboxGone, VmpoolError, call_lost
from vmpool.guests.burst_gate import BurstGate
from vmpool.pool.manager import PoolManager
from vmpool.rpc import requests
from vmpool.rpc.results import ProgramResult
from vmpool.saved.origin import Sizes
from vmpool.service.api import results
from vmpool.service.api.agent_calls import WorkHandlers
from vmpool.service.api.collector import Collector
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method, Route
from vmpool.service.api.program_clock import ProgramClock
from vmpool.service.lifecycle.create import SandboxFactory
from vmpool.service.phase import DaemonPhase
from vmpool.service.sandboxes.sandbox import Cause, Sandbox

_MOST_SLOWDOWN = 20
"""On a host that is slower than this, a program is given up with no verdict."""


@dataclass(frozen=True)
class ProgramHandlers(WorkHandlers):
    """Serves the methods of a batch."""

    factory: SandboxFactory
    pools: PoolManager
    phase: DaemonPhase
    burst_gate: BurstGate

    @Method("batch.plan", route=Route.REACHABLE, audit=Audit.IF_FAILED)
    async def plan(self, context: Context, request: requests.PlanBatch) -> list[dict[str, Any]]:
        """Says how many of a pool's sandboxes this node can keep busy, or why it has none for the caller."""
        try:
            pool = self.factory.pool_name(context.caller, request.pool)
            sizes = self.pools.sources[pool].restorer.origin.sizes
            if request.isolation == "process":
                _check_can_confine(sizes)
        except VmpoolError as error:
            return [{"busy": 0, "refusal": errors.to_wire(error)}]
        return [{"busy": max(1, len(os.sched_getaffinity(0)) // sizes.vcpus)}]

    @Method("run_program", route=Route.PLACED)
    async def run_program(self, context: Context, request: requests.RunProgram) -> ProgramResult:
        """Runs a program in a fresh sandbox, or as the next in a batch's own.

        SandboxGone says that the program did not begin. A sandbox that it brings down is part of its result.
        """
        self._timeout_s(request.timeout_s)
        if request.sandbox is None:
            fresh = requests.Create(**request.model_dump(include={"pool", "labels"}))
            sandbox = await self.factory.create(context.caller, fresh, context.call_id, once=True)
        else:
            sandbox = await self._prepare_for_next(context, request, request.sandbox)
        is_reusable = False
        try:
            result = await self._judge(context, request, sandbox)
            # The guest's word must not keep a fresh sandbox alive.
            is_reusable = result["reusable"] and request.sandbox is not None
            return result
        finally:
            if not is_reusable:
                cause = Cause("killed", "it had run its last program")
                context.after_reply(partial(self.manager.end, sandbox, cause))

    async def _prepare_for_next(self, context: Context, request: requests.RunProgram, named: str) -> Sandbox:
        """Confines a batch's sandbox at its first program. It ends one that is near its lifetime's end."""
        try:
            sandbox = await self.manager.use(context.caller, named)
        except SandboxGone as error:
            raise call_lost(str(error).rstrip(".")) if context.call_id.is_repeat else error from None
        if not sandbox.lease.once:
            raise BadRequest("A program needs a sandbox that was made for its batch.")
        _check_can_confine(sandbox.origin.sizes)
        left_s = sandbox.lease.expires_at - time.time()
        is_old = left_s < max(2 * request.timeout_s, sandbox.lease.lifetime_s / 2)
        if sandbox.is_confined and (is_old or self.phase.closed) and not context.call_id.is_repeat:
            self.manager.end(sandbox, Cause("killed", "its batch goes on in another"))
            sandbox.check_exists()
        if not sandbox.is_confined:
            arguments = {
                "sandbox_env": sandbox.lease.env,
                "timeout_s": _MOST_SLOWDOWN * deadlines.RUNTIME_CALL_S,
            }
            await sandbox.call(CallId.new(), Reply, "program.confine", arguments)
            sandbox.is_confined = True
        return sandbox

    async def _judge(self, context: Context, request: requests.RunProgram, sandbox: Sandbox) -> ProgramResult:
        self.monitor.check_observed(sandbox.lease.pool, sandbox.guest)
        if (request.memory_mib or 0) > sandbox.lease.memory_mib:
            raise BadRequest(f"memory_mib may be at most the pool's {sandbox.lease.memory_mib}.")
        output = Collector(context, requests.Collecting(max_output_bytes=request.max_output_bytes))
        source = msgpack.packb([request.code, request.stdin, request.files])
        arguments = {
            "language": request.language,
            "env": request.env or {},
            "sandbox_env": sandbox.lease.env,
            "memory_bytes": request.memory_mib and request.memory_mib << 20,
            "keep_bytes": output.limit,
            "source_bytes": len(source),
            "timeout_s": _MOST_SLOWDOWN * request.timeout_s + deadlines.RUNTIME_CALL_S,
        }
        clock = ProgramClock(sandbox.guest.machine, sandbox.origin.sizes.vcpus, request.timeout_s)
        timing = asyncio.create_task(clock.run(partial(_time_out, sandbox, request.timeout_s)))
        try:
            reply = await sandbox.call(
                context.call_id, ProgramReply, "program.run", arguments, source, None, output.add
            )
        except SandboxGone as error:
            return results.of_a_lost_sandbox(error, output, sandbox.lease, clock.has_run_out)
        finally:
            timing.cancel()
        self.burst_gate.note_demand()
        if reply.stopped == "cancelled":
            raise call_lost("The program was stopped when its connection broke")
        if reply.stopped and not (clock.has_run_out or context.call_id.is_repeat):
            raise HostError("The host was too busy to give the program its time. Lower the concurrency.")
        result = results.program_result(reply, output, sandbox.lease, request.timeout_s, request.memory_mib)
        await self._add_notes(context, sandbox, result, output.complaints())
        return result


def _check_can_confine(sizes: Sizes) -> None:
    if sizes.containers:
        raise BadRequest('A template for containers cannot keep programs apart. Use `isolation="sandbox"`.')


async def _time_out(sandbox: Sandbox, after_s: float) -> None:
    # If the sandbox has ended, the program's own call says so.
    with suppress(VmpoolError):
        arguments = {"after_s": after_s, "timeout_s": deadlines.RUNTIME_CALL_S}
        await sandbox.call(CallId.new(), Reply, "program.time_out", arguments)
