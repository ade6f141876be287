"""Serves the methods on background jobs, and those that follow a process or a watch as it goes."""

from collections.abc import Awaitable
from typing import Any

from guest_agent.protocol import MAX_JOBS, MAX_OPERATIONS, ProtocolError
from vmpool import deadlines
from vmpool.agent.replies import DETAILED_EVENT, FOLLOWED, PROCESS, JobList, JobRead, Reply, parse_record
from vmpool.errors import AtCapacity
from vmpool.rpc import requests
from vmpool.rpc.results import JobSummary
from vmpool.service.api import results
from vmpool.service.api.agent_calls import WorkHandlers
from vmpool.service.api.collector import MAX_EVENT_BYTES, Collector
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method
from vmpool.service.sandboxes.sandbox import Sandbox

_SPARE_CALLS = 8


class ProcessHandlers(WorkHandlers):
    """Serves the methods on jobs, processes and watches."""

    @Method("job.list", audit=Audit.IF_FAILED)
    async def list_jobs(self, context: Context, request: requests.OnSandbox) -> list[JobSummary]:
        """Lists the jobs, running or lately ended."""
        return [results.job_summary(job) for job in (await self._relay(context, request, JobList)).jobs]

    @Method("job.read", audit=Audit.BEST_EFFORT)
    async def read_job(self, context: Context, request: requests.ReadJob) -> dict[str, Any]:
        """Waits for a job, and returns its output from an offset on."""
        sandbox = await self.manager.use(context.caller, request.sandbox)
        # Longer than any sandbox runs at a stretch.
        most_s = 2 * self.config.now.limits.max_lifetime_s
        wait_s = most_s if request.wait_s is None else min(request.wait_s, most_s)
        output = Collector(context, request)
        arguments = {
            **request.model_dump(include={"job", "pid", "tag", "offset", "until_output", "stream"}),
            "keep_bytes": output.limit,
            "save": not request.stream,
            "wait_s": wait_s,
            "timeout_s": wait_s + deadlines.RUNTIME_CALL_S,
        }
        if context.for_a_model and sandbox.guest.link.knows("job.read", "readable"):
            arguments["readable"] = True
        reply = await sandbox.call(context.call_id, JobRead, "job.read", arguments, on_output=output.add)
        describe = results.cell_result if reply.job.kind == "cell" else results.command_result
        result = describe(reply, output, sandbox.lease, None)
        if reply.job.kind != "watch":
            await self._add_notes(context, sandbox, result, results.complaints_in(reply, output))
        progress = results.job_progress(reply, output, result)
        return {**result, **progress}

    @Method("job.stop", audit=Audit.BEST_EFFORT)
    @Method("job.signal", requests.SignalJob)
    @Method("job.write", requests.WriteJob)
    @Method("job.resize", requests.ResizeJob)
    async def control_job(self, context: Context, request: requests.OnJob) -> None:
        """Ends a job's work, or gives it a signal, input or a new size for its terminal."""
        await self._relay(context, request, Reply)

    @Method("process.start", idempotent=False)
    async def start_process(self, context: Context, request: requests.StartProcess) -> dict[str, Any]:
        """Starts a program and follows it. The program outlives the call, and only its time-out ends it."""
        sandbox = await self.manager.use(context.caller, request.sandbox)
        self.monitor.check_observed(sandbox.lease.pool, sandbox.guest)
        work = {
            **request.model_dump(exclude={"sandbox", "argv", "open_stdin"}, exclude_none=True),
            "kind": "command",
            "argv": True,
            "stdin": request.open_stdin,
            "sandbox_env": sandbox.lease.variables,
        }
        argv = b"\0".join(request.argv)
        return await self._follow(context, sandbox, "job.start", {"work": work, "offset": 0}, argv)

    @Method("process.follow", idempotent=False)
    async def follow_process(self, context: Context, request: requests.OnJob) -> dict[str, Any]:
        """Follows a running program from now on."""
        sandbox = await self.manager.use(context.caller, request.sandbox)
        arguments = {**request.model_dump(exclude={"sandbox"}), "offset": "end", "only": "command"}
        return await self._follow(context, sandbox, "job.read", arguments)

    @Method("process.list", audit=Audit.IF_FAILED, idempotent=False)
    async def list_processes(self, context: Context, request: requests.OnSandbox) -> list[dict[str, Any]]:
        """Lists the commands that run as jobs, with their arguments and variables."""
        found: list[dict[str, Any]] = []

        def gather(_: str, data: bytes | int) -> None:
            if len(found) >= MAX_JOBS:
                raise ProtocolError("more processes than the limit")
            pid, tag, argv, env, cwd = parse_record(PROCESS, data)
            found.append({"pid": pid, "tag": tag, "argv": argv, "env": env, "cwd": cwd})

        await self._relay(context, request, Reply, gather)
        return found

    @Method("file.watch")
    async def watch(self, context: Context, request: requests.Watch) -> JobSummary:
        """Starts a job that watches a directory."""
        work = {"kind": "watch", **request.model_dump(exclude={"sandbox"})}
        sandbox = await self.manager.use(context.caller, request.sandbox)
        return await self._start_job(context, sandbox, work, request.path)

    @Method("watch.follow", idempotent=False)
    async def follow_watch(self, context: Context, request: requests.Watch) -> dict[str, Any]:
        """Watches a directory for as long as the call lasts."""
        sandbox = await self.manager.use(context.caller, request.sandbox)
        work = {"kind": "watch", **request.model_dump(exclude={"sandbox"})}
        work |= {"details": True, "ends_with_reader": True}
        return await self._follow(context, sandbox, "job.start", {"work": work, "offset": 0}, request.path)

    @Method("watch.take", audit=Audit.IF_FAILED)
    async def take_events(self, context: Context, request: requests.OnJob) -> dict[str, Any]:
        """Returns what a watch with details has seen since the last time."""
        events, left = [], MAX_EVENT_BYTES

        def gather(_: str, data: bytes | int) -> None:
            nonlocal left
            events.append(parse_record(DETAILED_EVENT, data))
            if isinstance(data, int) or (left := left - len(data) - 128) < 0:
                raise ProtocolError("more events than the limit")

        unread = {"only": "watch", "offset": "unread", "wait_s": 0, "stream": True}
        arguments = self._arguments(request) | unread
        sandbox = await self.manager.use(context.caller, request.sandbox)
        reply = await sandbox.call(context.call_id, JobRead, "job.read", arguments, on_output=gather)
        lost = [("overflow", b"", None)] if reply.job.missed else []
        return {"events": [*lost, *events], "running": not reply.job.ended}

    async def _follow(
        self, context: Context, sandbox: Sandbox, kind: str, arguments: dict[str, Any], source: bytes = b""
    ) -> dict[str, Any]:
        """Passes on all that a job gives, and keeps none. The first event is `job`, with its pid."""
        has_begun = False

        def forward(stream: str, data: bytes | int) -> Awaitable[None] | None:
            nonlocal has_begun
            if isinstance(data, int) or has_begun == (stream == "job"):
                raise ProtocolError("a job's output out of order")
            has_begun = True
            if stream in ("stdout", "stderr"):
                return context.emit(stream, data)
            if stream == "job":
                return context.emit(stream, parse_record(FOLLOWED, data))
            return context.emit("event", parse_record(DETAILED_EVENT, data))

        # Else no call would be left with which to end one of them.
        if sandbox.guest.link.free_slots <= _SPARE_CALLS:
            most = MAX_OPERATIONS - _SPARE_CALLS
            raise AtCapacity(f"The sandbox is at its limit of {most} streams at once. Disconnect from one.")
        wait_s = self.config.now.limits.max_lifetime_s
        arguments |= {"follow": True, "stream": True, "source_bytes": len(source)}
        arguments |= {"wait_s": wait_s, "timeout_s": wait_s + deadlines.RUNTIME_CALL_S}
        reply = await sandbox.call(context.call_id, JobRead, kind, arguments, source, on_output=forward)
        no_output = Collector(context, requests.Collecting())
        result = results.command_result(reply, no_output, sandbox.lease, None)
        if reply.job.kind != "watch":
            await self._add_notes(context, sandbox, result, "")
        return {**result, "signal": reply.signal, "running": not reply.job.ended}
