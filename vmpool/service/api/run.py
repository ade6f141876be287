"""Cells, commands and background jobs."""

from collections.abc import Awaitable, Callable
from typing import Any

from vmpool.agent.replies import ContextInfo, ContextList, JobInfo, JobList, JobRead, Reply, WorkReply
from vmpool.errors import BadRequest
from vmpool.service import outcomes, requests
from vmpool.service.api.collector import Collector
from vmpool.service.api.context import Context
from vmpool.saved.lease import Lease
from vmpool.service.lifecycle.sandbox import Sandbox
from vmpool.text import decoded

Result = dict[str, Any]
Describe = Callable[[WorkReply, Collector, Lease, float | None], Result]


async def run_code(context: Context, request: requests.RunCode) -> Result:
    if request.language == "bash" and not request.context:
        done = await _run(context, request, "command", {}, request.code, b"", outcomes.command_result)
        return done if request.background else outcomes.command_as_cell(done)
    arguments: Result = {
        "language": request.language,
        "context": request.context,
        "image_bytes": request.image_bytes,
    }
    if request.must_exist:
        arguments["must_exist"] = True
    if request.extracts and request.stream and not request.background:
        arguments["extracts"] = True
    if request.background:
        arguments["timeout_s"] = context.service.limits.max_timeout_s
    return await _run(context, request, "cell", arguments, request.code, b"", outcomes.cell_result)


async def run_command(context: Context, request: requests.RunCommand) -> Result:
    arguments = {
        "cwd": request.cwd,
        "user": request.user,
        "terminal": request.terminal,
        "stdin": request.open_stdin or request.stdin is not None,
    }
    stdin = request.stdin or b""
    return await _run(context, request, "command", arguments, request.command, stdin, outcomes.command_result)


async def _run(
    context: Context,
    request: requests.Run,
    kind: str,
    arguments: dict[str, Any],
    source: bytes,
    stdin: bytes,
    describe: Describe,
) -> Result:
    if request.timeout_s or not request.background:
        arguments["timeout_s"] = context.timeout_s(request.timeout_s)
    if request.env and request.sandbox is not None:
        arguments["env"] = request.env

    async def run_in(sandbox: Sandbox) -> Result:
        def emit(stream: str, data: Any) -> Awaitable[None] | None:
            # A caller who has seen output counts on picking the call up.
            context.service.roster.settle(sandbox)
            return context.emit(stream, data)

        context.service.watching.check(sandbox.lease.pool, sandbox)
        arguments["sandbox_env"] = sandbox.lease.env
        if request.background:
            return await start_job(context, sandbox, {**arguments, "kind": kind}, source)
        output = Collector(request, emit)
        arguments.update(output.arguments, source_bytes=len(source))
        if request.sandbox is None and not request.keep_if_cut_s:
            arguments["save"] = False
        reply = await context.call(sandbox, WorkReply, kind, arguments, source + stdin, on_output=output.add)
        context.service.lull.note_demand()
        return await with_notes(
            context, sandbox, describe(reply, output, sandbox.lease, arguments["timeout_s"])
        )

    if request.sandbox is not None:
        if request.allow is not None or request.deny is not None:
            raise BadRequest("allow and deny are for a fresh sandbox. Set this one's network instead.")
        return await run_in(await context.sandbox(request.sandbox))
    if request.background:
        raise BadRequest("Background work needs a sandbox that lasts. Create one first.")
    service = context.service
    fresh = requests.Create(pool=request.pool, env=request.env, allow=request.allow, deny=request.deny)
    sandbox = await service.claims.create(context.caller, fresh, context.call_id, once=True)
    try:
        result = await run_in(sandbox)
        if request.keep_if_cut_s and result["truncated"] and not sandbox.guest.ended:
            idle_timeout_s = min(request.keep_if_cut_s, sandbox.lease.idle_timeout_s)
            service.roster.amend(sandbox, {"idle_timeout_s": idle_timeout_s, "once": False})
            sandbox.suspend_when_idle()
            result["sandbox_id"] = sandbox.lease.id
        return result
    finally:
        if sandbox.lease.once:
            context.after_reply(lambda: service.roster.end(sandbox, "killed", "it was made for one call"))


async def with_notes(context: Context, sandbox: Sandbox, result: Result) -> Result:
    if context.call_id.start:
        result["truncated"] = True
        result["notes"].append("The daemon restarted, so the start of the output was only streamed.")
    result["notes"] += dict.fromkeys(sandbox.news)
    sandbox.news.clear()
    network = context.service.network
    if denials := await network.take_denials(sandbox):
        result["denied"] = list(denials)
        result["notes"].insert(
            0, outcomes.denial_note(denials, network.policies.allowed(sandbox.lease), sandbox.lease.cut)
        )
    elif sandbox.guest.has_only_a_proxy and outcomes.ignored_the_proxy(result):
        result["notes"].insert(0, outcomes.proxy_note(network.policies.allowed(sandbox.lease)))
    return result


def _describe_job(job: JobInfo) -> Result:
    return {**job.model_dump(), "summary": decoded(job.summary[:200])}


async def start_job(context: Context, sandbox: Sandbox, work: dict[str, Any], source: bytes = b"") -> Result:
    arguments = {**context.brief(), "work": work, "source_bytes": len(source)}
    return _describe_job(await context.call(sandbox, JobInfo, "job.start", arguments, source))


async def list_jobs(context: Context, request: requests.OnSandbox) -> list[Result]:
    reply = await context.call(request.sandbox, JobList, "job.list", context.brief())
    return [_describe_job(job) for job in reply.jobs]


async def read_job(context: Context, request: requests.ReadJob) -> Result:
    sandbox = await context.sandbox(request.sandbox)
    most_s = context.service.limits.max_timeout_s
    wait_s = most_s if request.wait_s is None else min(request.wait_s, most_s)
    output = Collector(request, context.emit)
    arguments = {
        **request.model_dump(include={"job", "pid", "tag", "offset", "until_output"}),
        **output.arguments,
        "wait_s": wait_s,
        "timeout_s": wait_s + context.brief()["timeout_s"],
    }
    reply = await context.call(sandbox, JobRead, "job.read", arguments, on_output=output.add)
    describe = outcomes.cell_result if reply.job.kind == "cell" else outcomes.command_result
    result = describe(reply, output, sandbox.lease, None)
    if reply.job.kind != "watch":
        await with_notes(context, sandbox, result)
    if reply.job.missed:
        result["notes"].append(
            f"{reply.job.missed} bytes of older output are gone: a job keeps its last 2 MiB."
        )
    return result | {
        "truncated": result["truncated"] or reply.job.missed > 0,
        "offset": reply.job.offset,
        "running": not reply.job.ended,
        "events": output.events,
    }


def job_control(kind: str) -> Callable[[Context, requests.OnJob], Any]:
    async def control(context: Context, request: requests.OnJob) -> None:
        arguments = {**context.brief(), **request.model_dump(exclude={"sandbox", "data"})}
        await context.call(request.sandbox, Reply, kind, arguments, getattr(request, "data", b""))

    return control


def context_control(kind: str) -> Callable[[Context, requests.OnContext], Any]:
    async def control(context: Context, request: requests.OnContext) -> None:
        await context.call(request.sandbox, Reply, kind, context.brief() | request.model_dump())

    return control


async def open_context(context: Context, request: requests.OpenContext) -> Result:
    arguments = context.brief() | request.model_dump()
    return (await context.call(request.sandbox, ContextInfo, "context.open", arguments)).model_dump()


async def list_contexts(context: Context, request: requests.OnSandbox) -> list[Result]:
    reply = await context.call(request.sandbox, ContextList, "context.list", context.brief())
    return [found.model_dump() for found in reply.contexts]
