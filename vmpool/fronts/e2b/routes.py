"""Lists the control routes, and what to use in place of those that vmpool lacks."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from vmpool.fronts.e2b import builds, control, shapes
from vmpool.fronts.e2b.exchange import Exchange, parse
from vmpool.fronts.e2b.failures import Failure, unsupported
from vmpool.rpc import requests


@dataclass(frozen=True)
class Route:
    """Describes a control route, both to serve it and for OpenAPI."""

    method: str
    path: str
    handler: Callable[..., Awaitable[control.Answer]]
    takes: type[BaseModel] | None
    """The query of a GET, and else the body."""
    statuses: tuple[int, ...]
    gives: Any = None
    is_old: bool = False

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        # An admin names another tenant's snapshot with a slash.
        return re.compile(re.sub(r"\{\w+\}", "([^/]+)", self.path.replace("{templateID}", "(.+)")))


_ONE = "/sandboxes/{sandboxID}"
_BUILD = "/templates/{templateID}/builds/{buildID}"
_LISTING = (control.list_sandboxes, shapes.SandboxQuery, (200,), list[shapes.SandboxInfo])
_CONNECTING = (control.connect, shapes.Connection, (200, 201), shapes.Sandbox)
ROUTES = [
    Route("POST", "/v2/sandboxes", control.create, shapes.NewSandbox, (201,), shapes.Sandbox),
    Route("GET", "/v2/sandboxes", *_LISTING),
    Route("POST", f"/v2{_ONE}/connect", *_CONNECTING),
    Route("GET", _ONE, control.get, None, (200,), shapes.SandboxInfo),
    Route("DELETE", _ONE, control.kill, None, (204,)),
    Route("POST", f"{_ONE}/timeout", control.set_timeout, shapes.NewTimeout, (204,)),
    Route("POST", f"{_ONE}/pause", control.pause, shapes.Pause, (204,)),
    Route("POST", f"{_ONE}/fork", control.fork, shapes.NewForks, (201,), list[shapes.Fork]),
    Route("PUT", f"{_ONE}/network", control.set_network, shapes.NetworkChange, (204,)),
    Route("GET", f"{_ONE}/metrics", control.samples, shapes.Period, (200,), list[shapes.Sample]),
    Route("POST", f"{_ONE}/snapshots", control.snapshot, shapes.NewSnapshot, (201,), shapes.Snapshot),
    Route("GET", "/snapshots", control.list_snapshots, shapes.SnapshotQuery, (200,), list[shapes.Snapshot]),
    Route("POST", "/v3/templates", builds.announce, shapes.NewTemplate, (202,), shapes.AnnouncedBuild),
    Route("GET", "/templates/{templateID}/files/{hash}", builds.upload_link, None, (201,), shapes.UploadLink),
    Route("POST", f"/v2{_BUILD}", builds.start, shapes.TemplateRecipe, (202,), shapes.StartedBuild),
    Route("GET", f"{_BUILD}/status", builds.status, shapes.BuildQuery, (200,), shapes.BuildStatus),
    Route("GET", "/templates/aliases/{templateID}", control.find_template, None, (200,), shapes.Template),
    Route("DELETE", "/templates/{templateID}", control.remove_template, None, (204,)),
    Route("POST", "/sandboxes", control.create, shapes.NewSandbox, (201,), shapes.Sandbox, is_old=True),
    Route("POST", f"{_ONE}/connect", *_CONNECTING, is_old=True),
]

_TEMPLATES = ("tags, or lists of templates and builds", "vmpool's own client has `list_templates`.")
_TEAMS = ("teams and keys", "The operator makes a token for a tenant with `vmpool token create`.")
_LOGS = ("sandbox logs", "The operator can read `vmpool audit show SANDBOX`.")
_LACKING = {
    r"/templates/tags|/(v[23]/|default-)?templates.*": _TEMPLATES,
    r"/volume.*": ("writable volumes", "vmpool's own client has read-only ones, from `create_volume`."),
    r"/secrets.*": ("secrets", "The operator gives a pool `secrets`, which the gateway adds to requests."),
    r"/(teams|api-keys|access-tokens).*": _TEAMS,
    r".*/(logs|record)": _LOGS,
    r".*/paused-retention": ("retention for one sandbox", "The operator sets limits.max_paused_s."),
    r"/sandboxes/metrics": ("metrics of many sandboxes", "Ask for each one's, or read vmpool's /metrics."),
}
_OURS = re.compile(
    r"/(v[23]|sandboxes|snapshots|(default-)?templates|volumes|volumecontent|secrets|teams|api-keys"
    r"|access-tokens|unstable)(/.*)?",
    re.DOTALL,
)


def is_control(path: str) -> bool:
    """Tells whether a path is of E2B's control plane, served or not."""
    return bool(_OURS.fullmatch(path))


async def answer(exchange: Exchange) -> None:
    """Finds a request's route, parses its input, and sends its handler's answer."""
    route, names = _find(exchange.method, exchange.path)
    body = await exchange.body()
    given = None
    if route.takes:
        given = (
            requests.parse(route.takes, exchange.query) if route.method == "GET" else parse(route.takes, body)
        )
    await exchange.reply(*await route.handler(exchange, given, *names))


def _find(method: str, path: str) -> tuple[Route, tuple[str, ...]]:
    # These two would pass for the name of a sandbox and of a snapshot.
    if path not in ("/sandboxes/metrics", "/templates/tags"):
        for route in ROUTES:
            if route.method == method and (match := route.pattern.fullmatch(path)):
                return route, match.groups()
    for pattern, words in _LACKING.items():
        if re.fullmatch(pattern, path):
            raise unsupported(*words)
    # Not 404, which the SDKs take to mean that a sandbox is gone.
    raise Failure(501, "vmpool does not have this route. /openapi.json lists those that it has.")
