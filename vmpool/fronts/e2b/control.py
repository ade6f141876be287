"""Handles the control routes. Each handler's docstring is its route's description in /openapi.json."""

import hashlib
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote

from vmpool import ids
from vmpool.agent.call_id import CallId
from vmpool.errors import BadRequest, NotFound, SandboxGone
from vmpool.fronts.e2b import egress, shapes, views
from vmpool.fronts.e2b.exchange import Exchange
from vmpool.fronts.e2b.failures import Failure, unsupported
from vmpool.host.keyed_lock import KeyedLock
from vmpool.images.templates import Templates
from vmpool.images.tenant_images import ImageKey, TenantImage
from vmpool.pool.variants import offers
from vmpool.text import printable

STOCK_TEMPLATES = ("base", "code-interpreter-v1")
_PAGE = 100

Answer = tuple[int, Any]

_CREATES = KeyedLock()
"""By idempotency key, since the repeats of a request may overlap."""


def plain_name(template: str) -> str:
    """Returns a template's name without its default tag, or the id of the build that made it."""
    name, _, tag = template.rpartition(":")
    return name if name and (tag == "default" or ids.tag_in_id(tag)) else template


def pool_for(exchange: Exchange, name: str) -> dict[str, str | None] | None:
    """Returns the parameter of `create` that names the template's pool, if it has one."""
    config, peers = exchange.service.config.now, exchange.service.peers
    pool = config.e2b.templates.get(name, name)
    if pool in config.pools or peers.have_pool(pool):
        return {"pool": pool}
    return {"pool": None} if name in STOCK_TEMPLATES else None


async def _is_offered(exchange: Exchange, name: str) -> bool:
    """Tells whether the caller's usual pool offers a template of this name, or its tenant has built one."""
    service, caller = exchange.service, exchange.caller
    pool = service.config.now.pools[service.factory.pool_name(caller, None)]
    if offers(pool, name, caller.admin) and Templates(service.local.state_dir).has(name):
        return True
    return await own_template(exchange, name) is not None


async def own_template(exchange: Exchange, name: str) -> TenantImage | None:
    """Returns the template of this name that the caller's tenant built, if the caller may know of it."""
    caller, catalog = exchange.caller, exchange.service.peers.images
    if caller.is_scoped:
        return None
    return await catalog.look_up(ImageKey(caller.tenant, "template", name))


def _no_template(name: str) -> Failure:
    return Failure(
        404,
        f"There is no template `{printable(name, 80)}`. Use `base`, a pool, a snapshot or a template that "
        "your pool offers. Or build it, or have the operator map the name to a pool under [e2b.templates].",
    )


async def create(exchange: Exchange, new: shapes.NewSandbox) -> Answer:
    """Creates a sandbox. While it runs, a request with the same Idempotency-Key gives it again."""
    name = plain_name(new.templateID)
    parameters = {
        **egress.rules(new.network, new.allow_internet_access),
        "alias": name[:128] or None,
        "env": new.envVars or None,
        "labels": new.metadata or None,
        "term_s": new.timeout,
        "min_vcpus": new.cpuCount,
        "min_memory_mib": new.memoryMB,
        "pauses_at_deadline": new.autoPause,
        "keys_wake": bool(new.autoResume and new.autoResume.enabled),
        "public_ports": not new.network or new.network.allowPublicTraffic is not False,
        "key": True,
        "wants_sudo": True,
    }
    with suppress(NotFound):
        return await _create(exchange, parameters | (pool_for(exchange, name) or {"snapshot": name}))
    if not await _is_offered(exchange, name):
        raise _no_template(name)
    return await _create(exchange, parameters | {"template": name})


async def _create(exchange: Exchange, parameters: dict[str, Any]) -> Answer:
    if not (key := exchange.headers.get("idempotency-key")):
        return 201, views.sandbox(exchange.service, await exchange.call("create", parameters))
    owner = f"{exchange.caller.tenant}\0{exchange.caller.name}\0{key}"
    call_id = CallId(hashlib.sha256(owner.encode()).hexdigest()[:32], sent_ago_s=0)
    async with _CREATES[call_id.name]:
        return 201, views.sandbox(
            exchange.service, await exchange.call("create", parameters, call_id=call_id)
        )


async def connect(exchange: Exchange, wanted: shapes.Connection, sandbox: str) -> Answer:
    """Gives a sandbox's tokens, and resumes it (201) if it is paused. This never shortens its time-out."""
    parameters = {"sandbox": sandbox, "term_s": wanted.timeout, "from_disk": not wanted.memory}
    shown = await exchange.call("connect", parameters)
    return 201 if shown["resumed"] else 200, views.sandbox(exchange.service, shown)


async def get(exchange: Exchange, _: None, sandbox: str) -> Answer:
    """Describes a sandbox."""
    return 200, views.info(exchange.service, await exchange.call("get", {"sandbox": sandbox}))


async def list_sandboxes(exchange: Exchange, query: shapes.SandboxQuery) -> Answer:
    """Lists sandboxes, newest first. It needs a token made with --allow-list."""
    # The SDKs quote each name and value once more than a query string needs.
    labels = {unquote(name): unquote(value) for name, value in parse_qsl(query.metadata, True)}
    after = query.startedAfter.timestamp() - 1e-6 if query.startedAfter else 0
    found = [
        shown
        for shown in await exchange.call("list", {"labels": labels})
        if views.state_of(shown) in query.state
        and plain_name(query.template or "") in ("", shown["alias"] or shown["pool"])
        and shown["created_at"] >= after
    ]
    page = _page(exchange, query, found, lambda shown: shown["id"], query.order == "desc")
    return 200, [views.info(exchange.service, shown) for shown in page]


def _page(
    exchange: Exchange,
    paging: shapes.Paging,
    found: list[shapes.Shown],
    name_of: Callable[[shapes.Shown], str],
    newest_first: bool,
) -> list[shapes.Shown]:
    """Returns one page, and sets the token for the next.

    The token is the last one's sort key, so a page is right even if that one has gone meanwhile.
    """

    def sort_key(shown: shapes.Shown) -> str:
        digest = hashlib.sha256(name_of(shown).encode()).hexdigest()
        return f"{round(shown['created_at'] * 1e6):020}-{digest[:16]}"

    if token := paging.nextToken:
        if not token[:20].isdigit() or len(token) != 37:
            raise BadRequest("nextToken is not one that a page gave.")
        found = [
            shown for shown in found if (sort_key(shown) < token if newest_first else sort_key(shown) > token)
        ]
    page = sorted(found, key=sort_key, reverse=newest_first)[: min(paging.limit, _PAGE)]
    if len(page) < len(found):
        exchange.reply_headers["x-next-token"] = sort_key(page[-1])
    return page


async def kill(exchange: Exchange, _: None, sandbox: str) -> Answer:
    """Ends a sandbox, running or paused."""
    if not await exchange.call("kill", {"sandbox": sandbox}):
        raise SandboxGone(f"Sandbox {sandbox} has ended already.")
    return 204, None


async def set_timeout(exchange: Exchange, wanted: shapes.NewTimeout, sandbox: str) -> Answer:
    """Moves a running sandbox's end, to later or to sooner."""
    return 204, await exchange.call("term.set", {"sandbox": sandbox, "term_s": wanted.timeout})


def _check_memory(saving: shapes.Saving) -> None:
    if not saving.memory:
        raise unsupported("saving of the disk alone", "It always saves the memory too; leave the option out.")


async def pause(exchange: Exchange, wanted: shapes.Pause, sandbox: str) -> Answer:
    """Saves a sandbox and frees its memory. Gives 409 if it is paused already."""
    _check_memory(wanted)
    if not await exchange.call("pause", {"sandbox": sandbox}):
        raise Failure(409, f"Sandbox {sandbox} is paused already.")
    return 204, None


async def fork(exchange: Exchange, wanted: shapes.NewForks, sandbox: str) -> Answer:
    """Copies a sandbox with its memory. Either all the copies start, or none."""
    parameters = {"sandbox": sandbox, "count": wanted.count, "term_s": wanted.timeout, "key": True}
    children = await exchange.call("fork", parameters)
    return 201, [{"sandbox": views.sandbox(exchange.service, child)} for child in children]


async def set_network(exchange: Exchange, wanted: shapes.NetworkChange, sandbox: str) -> Answer:
    """Replaces a sandbox's network rules, and ends the connections that they no longer allow."""
    rules = egress.rules(wanted, wanted.allow_internet_access)
    return 204, await exchange.call(
        "network.set", {"sandbox": sandbox, "reset": True, "keep_cut": True, **rules}
    )


async def samples(exchange: Exchange, period: shapes.Period, sandbox: str) -> Answer:
    """Measures a sandbox's CPU, memory and disk. Gives that sample, after those of earlier requests."""
    taken = map(views.sample, await exchange.call("samples", {"sandbox": sandbox}))
    end = float("inf") if period.end is None else period.end
    return 200, [sample for sample in taken if period.start <= sample["timestampUnix"] <= end]


def _snapshot_id(exchange: Exchange, shown: shapes.Shown) -> str:
    name: str = shown["name"]
    return name if shown["tenant"] == exchange.caller.tenant else f"{shown['tenant']}/{name}"


def _snapshot(exchange: Exchange, shown: shapes.Shown) -> shapes.Snapshot:
    return {"snapshotID": _snapshot_id(exchange, shown), "names": [shown["name"]]}


async def snapshot(exchange: Exchange, wanted: shapes.NewSnapshot, sandbox: str) -> Answer:
    """Saves a copy of a sandbox, which goes on running. The snapshotID works as a templateID."""
    _check_memory(wanted)
    name = plain_name(wanted.name or f"snapshot-{secrets.token_hex(10)}")
    if pool_for(exchange, name) or await _is_offered(exchange, name):
        raise BadRequest(f"`{printable(name, 80)}` is the name of a template. Choose another.")
    return 201, _snapshot(exchange, await exchange.call("snapshot", {"sandbox": sandbox, "name": name}))


async def list_snapshots(exchange: Exchange, query: shapes.SnapshotQuery) -> Answer:
    """Lists snapshots, newest first. It needs a token made with --allow-list."""
    found = [
        shown
        for shown in await exchange.call("snapshot.list", {})
        if ids.without_secret(query.sandboxID or "") in ("", shown["sandbox_id"])
        and plain_name(query.name or "") in ("", shown["name"], _snapshot_id(exchange, shown))
    ]
    page = _page(exchange, query, found, lambda shown: _snapshot_id(exchange, shown), newest_first=True)
    return 200, [_snapshot(exchange, shown) for shown in page]


async def remove_template(exchange: Exchange, _: None, template: str) -> Answer:
    """Removes a snapshot, or a template that the caller's tenant built."""
    if pool_for(exchange, name := plain_name(template)):
        raise unsupported("removal of pools", "The operator changes the configuration.")
    try:
        return 204, await exchange.call("snapshot.remove", {"name": name})
    except NotFound:
        if not await _is_offered(exchange, name):
            raise
    return 204, await exchange.call("template.remove", {"name": name})


async def find_template(exchange: Exchange, _: None, template: str) -> Answer:
    """Says whether a name can be used as a templateID."""
    found = pool_for(exchange, name := plain_name(template))
    if found and (found["pool"] is None or exchange.caller.may_use(found["pool"])):
        return 200, {"templateID": name, "public": False}
    with suppress(NotFound):
        await exchange.call("snapshot.get", {"name": name})
        return 200, {"templateID": name, "public": False}
    if not await _is_offered(exchange, name):
        raise _no_template(name)
    return 200, {"templateID": name, "public": False}
