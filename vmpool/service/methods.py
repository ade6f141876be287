"""The service's methods by name, which is how every front calls it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from vmpool.errors import BadRequest, NotAllowed, SandboxGone
from vmpool.service import execution, files, requests
from vmpool.service.branching import describe_snapshot
from vmpool.service.context import Context
from vmpool.service.store import Lease
from vmpool.text import printable


async def _status(context: Context, _: requests.Request) -> dict[str, Any]:
    return context.service.status(context.caller)


async def _create(context: Context, request: requests.Create) -> dict[str, Any]:
    sandbox = await context.service.create(context.caller, request)
    if request.tied:
        sandbox.hold()
        context.tied.append(sandbox.lease.id)
    return context.service.describe(sandbox)


async def _get(context: Context, request: requests.OnSandbox) -> dict[str, Any]:
    return context.service.describe(context.service.pausing.look_up(context.caller, request.sandbox))


async def _list(context: Context, _: requests.Request) -> list[dict[str, Any]]:
    return [context.service.describe(sandbox) for sandbox in context.service.list_for(context.caller)]


async def _extend(context: Context, request: requests.Extend) -> None:
    sandbox = await context.sandbox(request.sandbox)
    context.service.roster.amend(sandbox, context.service.extension(sandbox.lease, request.seconds))


async def _set_network(context: Context, request: requests.SetNetwork) -> None:
    def change(lease: Lease) -> dict[str, Any]:
        return network.policies.narrow(lease.pool, request.allow, request.deny)

    network = context.service.network
    await network.enforce(await context.service.pausing.amend(context.caller, request.sandbox, change))


async def _url(context: Context, request: requests.OnPort) -> str:
    service = context.service
    change = partial(service.urls.grant, port=request.port)
    lease = await service.pausing.amend(context.caller, request.sandbox, change)
    url = service.urls.url_of(lease, request.port)
    await service.network.publish(lease)
    return url


async def _revoke_url(context: Context, request: requests.OnPort) -> None:
    def change(lease: Lease) -> dict[str, Any]:
        return {"urls": {key: port for key, port in lease.urls.items() if port != request.port}}

    service = context.service
    await service.network.publish(await service.pausing.amend(context.caller, request.sandbox, change))


async def _kill(context: Context, request: requests.OnSandbox) -> None:
    try:
        await context.service.pausing.kill(context.caller, request.sandbox, "it was killed on request")
    except SandboxGone as error:
        if error.reason == "not_found":
            raise


async def _pause(context: Context, request: requests.OnSandbox) -> None:
    await context.service.pausing.pause(context.caller, request.sandbox)


async def _resume(context: Context, request: requests.Resume) -> None:
    old_runtime = context.caller.consents(request.accept_old_runtime)
    await context.service.pausing.awake(context.caller, request.sandbox, old_runtime, request.from_disk)


async def _fork(context: Context, request: requests.Fork) -> list[dict[str, Any]]:
    children = await context.service.branching.fork(context.caller, request.sandbox, request.count)
    return [context.service.describe(child) for child in children]


async def _snapshot(context: Context, request: requests.Snapshot) -> dict[str, Any]:
    return describe_snapshot(
        await context.service.branching.snapshot(context.caller, request.sandbox, request.name)
    )


async def _list_snapshots(context: Context, _: requests.Request) -> list[dict[str, Any]]:
    if not context.caller.may_list:
        raise NotAllowed("This token may not list snapshots. One made with `--allow-list` may.")
    return [describe_snapshot(saved) for saved in context.service.branching.list_snapshots(context.caller)]


async def _get_snapshot(context: Context, request: requests.Named) -> dict[str, Any]:
    return describe_snapshot(context.service.branching.find_snapshot(context.caller, request.name))


async def _remove_snapshot(context: Context, request: requests.Named) -> None:
    await context.service.branching.remove_snapshot(context.caller, request.name)


async def _roll(context: Context, request: requests.Named) -> list[str]:
    if not context.caller.admin:
        raise NotAllowed("Only root or an admin token may roll a template through its pools.")
    return await context.service.pools.roll(request.name)


METHODS: dict[str, tuple[type[requests.Request], Callable[[Context, Any], Awaitable[Any]]]] = {
    "status": (requests.Request, _status),
    "create": (requests.Create, _create),
    "get": (requests.OnSandbox, _get),
    "list": (requests.Request, _list),
    "extend": (requests.Extend, _extend),
    "kill": (requests.OnSandbox, _kill),
    "pause": (requests.OnSandbox, _pause),
    "resume": (requests.Resume, _resume),
    "fork": (requests.Fork, _fork),
    "snapshot": (requests.Snapshot, _snapshot),
    "snapshot.list": (requests.Request, _list_snapshots),
    "snapshot.get": (requests.Named, _get_snapshot),
    "snapshot.remove": (requests.Named, _remove_snapshot),
    "template.roll": (requests.Named, _roll),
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
