"""The methods that run the daemon and manage its tokens."""

import asyncio
import os
import time
from typing import Any

from vmpool import limits
from vmpool.errors import BadRequest, NotAllowed, VmpoolError, going_away
from vmpool.service import requests, views
from vmpool.service.caller import Caller
from vmpool.service.api.context import Context
from vmpool.service.lifecycle.pause import lease_in
from vmpool.service.auth.tokens import rights_of
from vmpool.text import printable

_MINTED_TTL_S = 900


async def stop(context: Context, request: requests.Stop) -> int:
    if request.pause:
        await context.service.pause_all()
    context.service.end("stopping")
    return os.getpid()


async def drain(context: Context, request: requests.Drain) -> int:
    if request.cancel:
        context.service.cancel_drain()
        return 0
    return await context.service.drain(request.wait_s)


async def reload(context: Context, _: requests.Request) -> dict[str, list[str]]:
    # It goes on if the caller leaves.
    await asyncio.wait([reloading := context.service.reload()])
    if reloading.cancelled():
        raise going_away(context.service.ending.result())
    if isinstance(outcome := reloading.result(), VmpoolError):
        raise outcome
    return outcome


async def roll(context: Context, request: requests.Named) -> list[str]:
    return await context.service.pools.roll(request.name)


async def quarantine(context: Context, request: requests.Quarantine) -> dict[str, str | None]:
    service, caller = context.service, context.caller
    if bool(request.sandboxes) == bool(request.tenant or request.labels):
        raise BadRequest("Give either ids, or a tenant or labels.")
    found = [service.pausing.look_up(caller, sandbox) for sandbox in request.sandboxes or ()]
    ids = [lease_in(one).id for one in found or views.matching(service, caller, request)]
    return await service.quarantine.put_in(ids, printable(request.reason))


async def baseline(context: Context, request: requests.Baseline) -> dict[str, Any]:
    baselines = context.service.watching.baselines
    if request.relearn:
        baselines.forget(request.name)
    return baselines.describe(request.name)


async def create_token(context: Context, request: requests.NewToken) -> str:
    return context.service.access.tokens.create(request.name, rights_of(request))


async def list_tokens(context: Context, _: requests.Request) -> list[dict[str, Any]]:
    return context.service.access.tokens.describe_all()


async def revoke_token(context: Context, request: requests.Named) -> None:
    context.service.access.tokens.revoke(request.name)


async def mint_token(context: Context, request: requests.Grant) -> str:
    minter, tenant = context.caller, context.caller.tenant
    if (request.sandbox is None) == (not request.labels):
        raise BadRequest("A minted token is for one sandbox or for labels. Give either.")
    if (ttl_s := request.ttl_s or _MINTED_TTL_S) > limits.MAX_MINTED_TTL_S:
        raise BadRequest(f"ttl_s may be at most {limits.MAX_MINTED_TTL_S}.")
    if not all(map(minter.may_use, request.pools or ())):
        raise NotAllowed("A minted token cannot use a pool that its maker may not use.")
    if request.sandbox is not None:
        tenant = lease_in(context.service.pausing.look_up(minter, request.sandbox)).tenant
    rights = Caller(
        tenant,
        frozenset(request.pools) if request.pools else minter.pools,
        may_list=minter.may_list,
        sandbox=request.sandbox,
        labels=request.labels or {},
        expires_at=min(time.time() + ttl_s, minter.expires_at or float("inf")),
    )
    return context.service.access.tokens.mint(minter, rights)


async def revoke_minted_token(context: Context, request: requests.OnToken) -> None:
    context.service.access.tokens.revoke_minted(context.caller, request.token)
