"""The service's methods by name, which is how every front calls it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from vmpool.errors import BadRequest, SandboxGone
from vmpool.service import execution, files, requests
from vmpool.service.context import Context
from vmpool.text import printable


async def _status(context: Context, _: requests.Request) -> dict[str, Any]:
    return context.service.status(context.caller)


async def _create(context: Context, request: requests.Create) -> dict[str, Any]:
    sandbox = await context.service.create(context.caller, request)
    if request.tied:
        sandbox.hold()
        context.tied.append(sandbox)
    return context.service.describe(sandbox)


async def _get(context: Context, request: requests.OnSandbox) -> dict[str, Any]:
    return context.service.describe(context.sandbox(request.sandbox))


async def _list(context: Context, _: requests.Request) -> list[dict[str, Any]]:
    return [context.service.describe(sandbox) for sandbox in context.service.list_for(context.caller)]


async def _extend(context: Context, request: requests.Extend) -> None:
    context.service.extend(context.sandbox(request.sandbox), request.seconds)


async def _set_network(context: Context, request: requests.SetNetwork) -> None:
    service, sandbox = context.service, context.sandbox(request.sandbox)
    service.amend(sandbox, **service.network.policies.narrow(sandbox.lease.pool, request.allow, request.deny))
    await service.network.enforce(sandbox)


async def _url(context: Context, request: requests.OnPort) -> str:
    service, sandbox = context.service, context.sandbox(request.sandbox)
    url, fields = service.urls.grant(sandbox.lease, request.port)
    service.amend(sandbox, **fields)
    await service.network.publish(sandbox)
    # It may have ended meanwhile.
    context.sandbox(request.sandbox).note_visit()
    return url


async def _revoke_url(context: Context, request: requests.OnPort) -> None:
    service, sandbox = context.service, context.sandbox(request.sandbox)
    service.amend(
        sandbox, urls={key: port for key, port in sandbox.lease.urls.items() if port != request.port}
    )
    await service.network.enforce(sandbox)


async def _kill(context: Context, request: requests.OnSandbox) -> None:
    try:
        sandbox = context.sandbox(request.sandbox)
    except SandboxGone as error:
        if error.reason == "not_found":
            raise
        return
    if removal := context.service.end(sandbox, "killed", "it was killed on request", awaited=True):
        await asyncio.wait([removal])


METHODS: dict[str, tuple[type[requests.Request], Callable[[Context, Any], Awaitable[Any]]]] = {
    "status": (requests.Request, _status),
    "create": (requests.Create, _create),
    "get": (requests.OnSandbox, _get),
    "list": (requests.Request, _list),
    "extend": (requests.Extend, _extend),
    "kill": (requests.OnSandbox, _kill),
    "network.set": (requests.SetNetwork, _set_network),
    "url": (requests.OnPort, _url),
    "url.revoke": (requests.OnPort, _revoke_url),
    "run_code": (requests.RunCode, execution.run_code),
    "run_command": (requests.RunCommand, execution.run_command),
    "context.close": (requests.CloseContext, execution.close_context),
    "job.list": (requests.OnSandbox, execution.list_jobs),
    "job.read": (requests.ReadJob, execution.read_job),
    "job.stop": (requests.OnJob, execution.job_control("job.stop")),
    "job.signal": (requests.SignalJob, execution.job_control("job.signal")),
    "job.write": (requests.WriteJob, execution.job_control("job.write")),
    "job.resize": (requests.ResizeJob, execution.job_control("job.resize")),
    "file.read": (requests.ReadFile, files.read),
    "file.write": (requests.WriteFile, files.write),
    "file.stat": (requests.OnPath, files.stat),
    "file.list": (requests.ListFiles, files.list_entries),
    "file.watch": (requests.Recursive, files.watch),
    "file.make_directory": (requests.OnPath, files.change("file.make_directory")),
    "file.make_symlink": (requests.MakeSymlink, files.change("file.make_symlink")),
    "file.move": (requests.Move, files.change("file.move")),
    "file.remove": (requests.Recursive, files.change("file.remove")),
}


async def call(context: Context, method: str, parameters: Any) -> Any:
    if method not in METHODS:
        raise BadRequest(f"The daemon does not know `{printable(method, 40)}`. Upgrade it and restart it.")
    request_type, handler = METHODS[method]
    return await handler(context, requests.parse(request_type, parameters))
