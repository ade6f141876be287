"""Handles the routes of template builds. Each handler's docstring is its description in /openapi.json."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import quote

from vmpool import ids
from vmpool.errors import BadRequest, NotFound
from vmpool.fronts.e2b import shapes, template_steps
from vmpool.fronts.e2b.control import STOCK_TEMPLATES, Answer, own_template, plain_name, pool_for
from vmpool.fronts.e2b.exchange import Exchange
from vmpool.fronts.e2b.failures import unsupported
from vmpool.fronts.gate import origin_of
from vmpool.pool.variants import ceiling
from vmpool.text import printable

UPLOAD_PATH = re.compile("/templates/([^/]+)/files/([^/]+)")
_STOCK_IMAGES = ("e2bdev/base", "e2bdev/code-interpreter")
_DEFAULTS_OF_OLD_SDKS = {"vcpus": 2, "memory_mib": 1024}
"""They always send both sizes, and these for one that the caller did not name."""


async def announce(exchange: Exchange, new: shapes.NewTemplate) -> Answer:
    """Begins a template's build. It needs a token made with --allow-build."""
    name = plain_name(new.name or new.alias or "")
    if ":" in name or set(new.tags or ()) - {"default"}:
        raise unsupported("tags", "Give each version a name of its own.")
    if pool_for(exchange, name) or await _is_a_snapshot(exchange, name):
        raise BadRequest(f"`{printable(name, 80)}` is the name of a pool or a snapshot. Choose another.")
    sizes = {"vcpus": new.cpuCount or 0, "memory_mib": new.memoryMB or 0}
    if all(sizes.values()):
        service = exchange.service
        pool = service.config.now.pools[service.factory.pool_name(exchange.caller, None)]
        for size, amount in sizes.items() & _DEFAULTS_OF_OLD_SDKS.items():
            sizes[size] = min(amount, ceiling(pool, size))
    at_least = {f"min_{size}": amount for size, amount in sizes.items()}
    build = await exchange.call("build.open", {"name": name, **at_least})
    # The route for files has no build's id but this one.
    shown = {"templateID": f"{name}:{build}", "buildID": build, "public": False}
    return 202, shown | {"names": [name], "aliases": [name], "tags": ["default"]}


async def _is_a_snapshot(exchange: Exchange, name: str) -> bool:
    with suppress(NotFound):
        return bool(await exchange.call("snapshot.get", {"name": name}))
    return False


async def upload_link(exchange: Exchange, _: None, template: str, digest: str) -> Answer:
    """Gives the URL to which to PUT a tar file of what one step copies."""
    token = await exchange.call("build.grant", {"build": _build_in(template)})
    path = f"/templates/{quote(template, safe='')}/files/{quote(digest, safe='')}"
    return 201, {"present": False, "url": f"{origin_of(exchange.scope)}{path}?token={token}"}


async def upload(exchange: Exchange, template: str, digest: str) -> None:
    """Takes a tar file at the URL that `upload_link` gave."""
    parameters = {"build": _build_in(template), "folder": digest}
    await exchange.call("build.upload", parameters, upload=exchange.blocks())
    await exchange.reply(204)


def _build_in(template_id: str) -> str:
    if not ids.tag_in_id(build := template_id.rpartition(":")[2]):
        raise NotFound("That templateID is not one that a build's announcement gave.")
    return build


async def start(exchange: Exchange, recipe: shapes.TemplateRecipe, _: str, build: str) -> Answer:
    """Starts a build whose files have been uploaded, and does not wait for it."""
    base, login, parent = recipe.fromImage or "", recipe.fromImageRegistry, None
    if recipe.fromTemplate or not base or base.partition(":")[0] in _STOCK_IMAGES:
        name = plain_name(recipe.fromTemplate or "")
        # The empty name stands for the pool's own.
        base = f"template://{'' if name in STOCK_TEMPLATES else name}"
        if own := await own_template(exchange, name):
            parent = exchange.service.local.tenant_images.template_of(own)
    parameters = {
        "build": build,
        "instructions": template_steps.translate(base, parent, recipe.steps),
        "logins": {"*": (login.username, login.password)} if login else None,
        "start": recipe.startCmd,
        "ready": recipe.readyCmd,
        "no_cache": recipe.force or any(step.force for step in recipe.steps),
    }
    await exchange.call("build.start", parameters)
    return 202, {"buildID": build}


async def status(exchange: Exchange, query: shapes.BuildQuery, template: str, build: str) -> Answer:
    """Gives a build's state, and up to 100 lines of its output from logsOffset on."""
    found = await exchange.call("build.read", {"build": build, "offset": query.logsOffset})
    entries = [
        {"timestamp": datetime.fromtimestamp(at, UTC).isoformat(), "level": "info", "message": text}
        for at, text in found["lines"]
    ]
    shown = {"templateID": template, "buildID": build, "status": found["state"], "logEntries": entries}
    shown["logs"] = [text for _, text in found["lines"]]
    return 200, shown | ({"reason": {"message": found["problem"]}} if found["problem"] else {})
