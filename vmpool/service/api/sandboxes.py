"""The methods that make, find, change and end sandboxes and snapshots."""

import asyncio
import time
from contextlib import nullcontext
from typing import Any

from vmpool.errors import BadRequest, NotAllowed, SandboxGone
from vmpool.service import requests, views
from vmpool.service.lifecycle.snapshots import describe_snapshot
from vmpool.service.lifecycle.create import check_term
from vmpool.service.api.context import Context
from vmpool.service.auth.keys import key_of
from vmpool.saved.lease import Lease, term_of
from vmpool.service.lifecycle.pause import is_paused, lease_in
from vmpool.service.lifecycle.sandbox import Sandbox


async def status(context: Context, _: requests.Request) -> dict[str, Any]:
    return views.status(context.service, context.caller)


async def create(context: Context, request: requests.Create) -> dict[str, Any]:
    sandbox = await context.service.claims.create(context.caller, request, context.call_id)
    if request.tied:
        sandbox.hold()
        context.tie(sandbox.lease.id)
    if request.key:
        # After the reply. Such a caller comes over HTTP, and takes milliseconds to make its next call.
        asyncio.get_running_loop().call_soon(sandbox.expect_a_call)
    return _with_own_key(context, sandbox)


def _with_own_key(context: Context, sandbox: Sandbox) -> dict[str, Any]:
    shown = views.describe(context.service, sandbox)
    return shown | {"key": key_of(sandbox.lease.keys, context.caller)} if sandbox.lease.keys else shown


async def connect(context: Context, request: requests.Connect) -> dict[str, Any]:
    """Resumes the sandbox if need be, and gives a key. A running sandbox's term only grows."""
    service, caller = context.service, context.caller
    check_term(service.limits, request.term_s)
    before = service.pausing.look_up(caller, request.sandbox)
    sandbox = await service.pausing.awake(caller, request.sandbox, from_disk=request.from_disk)
    lease, resumed = sandbox.lease, sandbox is not before
    fields = {"keys": service.access.keys.add(lease.keys, caller, lease.id)}
    may_change = lease.deadline is not None and not caller.is_scoped
    if may_change and (resumed or time.time() + request.term_s > (lease.deadline or 0)):
        fields |= term_of(request.term_s)
    service.roster.amend(sandbox, fields)
    return _with_own_key(context, sandbox) | {"resumed": resumed}


async def set_term(context: Context, request: requests.SetTerm) -> None:
    sandbox = context.service.pausing.look_up(context.caller, request.sandbox)
    if not isinstance(sandbox, Sandbox):
        raise is_paused(request.sandbox)
    until = _within_lifetime(context, sandbox.lease, request.term_s)
    later = {"expires_at": max(sandbox.lease.expires_at, until)}
    context.service.roster.amend(sandbox, term_of(request.term_s) | later)


def _within_lifetime(context: Context, lease: Lease, seconds: float) -> float:
    most_s, until = context.service.limits.max_lifetime_s, time.time() + seconds
    if until > lease.created_at + lease.paused_s + most_s:
        raise BadRequest(f"That would take the sandbox past {most_s:g} s (limits.max_lifetime_s).")
    return until


async def get(context: Context, request: requests.OnSandbox) -> dict[str, Any]:
    return views.describe(context.service, context.service.pausing.look_up(context.caller, request.sandbox))


async def list_all(context: Context, request: requests.Filter) -> list[dict[str, Any]]:
    service = context.service
    return [views.describe(service, found) for found in views.matching(service, context.caller, request)]


async def usage(context: Context, request: requests.Filter) -> list[dict[str, Any]]:
    return await views.usage(context.service, context.caller, request)


async def tie(context: Context, request: requests.OnSandbox) -> None:
    """Never returns, so that a client which picks its calls up keeps the tie across a restart."""
    found = context.service.pausing.look_up(context.caller, request.sandbox)
    context.tie(request.sandbox)
    with found.held() if isinstance(found, Sandbox) else nullcontext():
        await asyncio.Event().wait()


async def extend(context: Context, request: requests.Extend) -> None:
    sandbox = await context.sandbox(request.sandbox)
    lease, until = sandbox.lease, _within_lifetime(context, sandbox.lease, request.seconds)
    ends = ("expires_at", "idle_not_before" if lease.deadline is None else "deadline")
    later = {key: max(getattr(lease, key), until) for key in ends}
    context.service.roster.amend(sandbox, later)


async def set_network(context: Context, request: requests.SetNetwork) -> None:
    def change(lease: Lease) -> dict[str, Any]:
        if not context.caller.admin:
            lease.check_not_cut()
        return {**network.policies.narrow(lease.pool, request.allow, request.deny), "cut": lease.quarantine}

    network = context.service.network
    await network.enforce(await context.service.pausing.amend(context.caller, request.sandbox, change))


async def url(context: Context, request: requests.OnPort) -> str:
    def change(lease: Lease) -> dict[str, Any]:
        lease.check_not_cut()
        return service.urls.grant(lease, request.port)

    service = context.service
    lease = await service.pausing.amend(context.caller, request.sandbox, change)
    url = service.urls.url_of(lease, request.port)
    await service.network.publish(lease)
    return url


async def revoke_url(context: Context, request: requests.OnPort) -> None:
    def change(lease: Lease) -> dict[str, Any]:
        return {"urls": {key: port for key, port in lease.urls.items() if port != request.port}}

    service = context.service
    await service.network.publish(await service.pausing.amend(context.caller, request.sandbox, change))


async def kill(context: Context, request: requests.OnSandbox) -> bool:
    """Says whether it still existed."""
    try:
        await context.service.pausing.kill(context.caller, request.sandbox, "it was killed on request")
    except SandboxGone as error:
        if error.reason in ("not_found", "quarantined"):
            raise
        return False
    return True


async def pause(context: Context, request: requests.OnSandbox) -> bool:
    return await context.service.pausing.pause(context.caller, request.sandbox)


async def resume(context: Context, request: requests.Resume) -> None:
    old_runtime = context.caller.consents(request.accept_old_runtime)
    service = context.service
    if lease_in(service.pausing.look_up(context.caller, request.sandbox)).quarantine:
        await service.quarantine.release(request.sandbox, old_runtime, request.from_disk)
    else:
        await service.pausing.awake(context.caller, request.sandbox, old_runtime, request.from_disk)


async def fork(context: Context, request: requests.Fork) -> list[dict[str, Any]]:
    if context.caller.sandbox is not None:
        raise NotAllowed("This token reaches only one sandbox, and may not make another.")
    check_term(context.service.limits, request.term_s)
    children = await context.service.branching.fork(context.caller, request, context.call_id)
    return [_with_own_key(context, child) for child in children]


async def snapshot(context: Context, request: requests.Snapshot) -> dict[str, Any]:
    return describe_snapshot(
        await context.service.branching.snapshot(
            context.caller, request.sandbox, request.name, context.call_id
        )
    )


async def list_snapshots(context: Context, _: requests.Request) -> list[dict[str, Any]]:
    if not context.caller.may_list:
        raise NotAllowed("This token may not list snapshots. One made with `--allow-list` may.")
    return [
        describe_snapshot(saved) for saved in await context.service.branching.list_snapshots(context.caller)
    ]


async def get_snapshot(context: Context, request: requests.Named) -> dict[str, Any]:
    return describe_snapshot(await context.service.branching.find_snapshot(context.caller, request.name))


async def remove_snapshot(context: Context, request: requests.Named) -> None:
    await context.service.branching.remove_snapshot(context.caller, request.name)
