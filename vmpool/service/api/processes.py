"""Calls that follow a process or a watch, and pass on all that it gives without keeping any."""

from collections.abc import Awaitable
from typing import Any

from guest_agent.protocol import MAX_JOBS, MAX_OPERATIONS, ProtocolError
from vmpool.agent.replies import DETAILED_EVENT, FOLLOWED, PROCESS, JobRead, Reply, parse_record
from vmpool.errors import AtCapacity
from vmpool.service import outcomes, requests
from vmpool.service.api.collector import Collector
from vmpool.service.api.context import Context
from vmpool.service.api.run import Result, with_notes
from vmpool.service.api.files import watching
from vmpool.service.lifecycle.sandbox import Sandbox

_SPARE_CALLS = 8
_MAX_EVENT_BYTES = 8 << 20


async def start_process(context: Context, request: requests.StartProcess) -> Result:
    """The process outlives the call. Only its own time-out ends it."""
    sandbox = await context.sandbox(request.sandbox)
    context.service.watching.check(sandbox.lease.pool, sandbox)
    work = {
        **request.model_dump(exclude={"sandbox", "argv", "open_stdin"}, exclude_none=True),
        "kind": "command",
        "argv": True,
        "stdin": request.open_stdin,
        "sandbox_env": sandbox.lease.env,
    }
    return await _follow(context, sandbox, "job.start", {"work": work, "offset": 0}, b"\0".join(request.argv))


async def follow_process(context: Context, request: requests.OnJob) -> Result:
    arguments = {**request.model_dump(exclude={"sandbox"}), "offset": "end", "only": "command"}
    return await _follow(context, await context.sandbox(request.sandbox), "job.read", arguments)


async def follow_watch(context: Context, request: requests.Watch) -> Result:
    arguments = {"work": watching(request) | {"details": True, "ends_with_reader": True}, "offset": 0}
    return await _follow(
        context, await context.sandbox(request.sandbox), "job.start", arguments, request.path
    )


async def _follow(
    context: Context, sandbox: Sandbox, kind: str, arguments: dict[str, Any], source: bytes = b""
) -> Result:
    """The first event is `job`, with the pid and whether there is a terminal."""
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
    if sandbox.guest.link.free_places <= _SPARE_CALLS:
        most = MAX_OPERATIONS - _SPARE_CALLS
        raise AtCapacity(f"The sandbox is at its limit of {most} streams at once. Disconnect from one.")
    wait_s = context.service.limits.max_lifetime_s
    arguments |= {"follow": True, "stream": True, "source_bytes": len(source)}
    arguments |= {"wait_s": wait_s, "timeout_s": wait_s + context.brief()["timeout_s"]}
    reply = await context.call(sandbox, JobRead, kind, arguments, source, on_output=forward)
    nothing = Collector(requests.Collecting(), context.emit)
    result = outcomes.command_result(reply, nothing, sandbox.lease, None)
    if reply.job.kind != "watch":
        await with_notes(context, sandbox, result)
    return result | {"signal": reply.signal, "running": not reply.job.ended}


async def take_events(context: Context, request: requests.OnJob) -> Result:
    """What a watch with details has seen since the last time."""
    events, left = [], _MAX_EVENT_BYTES

    def gather(_: str, data: bytes | int) -> None:
        nonlocal left
        events.append(parse_record(DETAILED_EVENT, data))
        if isinstance(data, int) or (left := left - len(data) - 128) < 0:
            raise ProtocolError("more events than the limit")

    arguments = {**context.brief(), "job": request.job, "only": "watch"}
    arguments |= {"offset": "unread", "wait_s": 0, "stream": True}
    reply = await context.call(request.sandbox, JobRead, "job.read", arguments, on_output=gather)
    lost = [("overflow", b"", None)] if reply.job.missed else []
    return {"events": [*lost, *events], "running": not reply.job.ended}


async def list_processes(context: Context, request: requests.OnSandbox) -> list[Result]:
    found: list[Result] = []

    def gather(_: str, data: bytes | int) -> None:
        if len(found) >= MAX_JOBS:
            raise ProtocolError("more processes than the limit")
        found.append(
            dict(zip(("pid", "tag", "argv", "env", "cwd"), parse_record(PROCESS, data), strict=True))
        )

    await context.call(request.sandbox, Reply, "process.list", context.brief(), on_output=gather)
    return found
