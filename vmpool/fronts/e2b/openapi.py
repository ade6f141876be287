"""Builds the OpenAPI description of the control routes."""

import re
from functools import cache
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter

from vmpool import __version__
from vmpool.fronts.e2b import shapes
from vmpool.fronts.e2b.routes import ROUTES, Route

Document = dict[str, Any]

_ABOUT = (
    "Creates and manages sandboxes. The routes are those of E2B's control plane. To run code, send "
    'POST /execute {"code": "..."} with the headers E2b-Sandbox-Id, E2b-Sandbox-Port: 49999 and '
    "X-Access-Token; the answer has one JSON object on each line."
)
_ERRORS = (
    "400: bad input. 401: no valid token. 403: not allowed. 404: no such sandbox or snapshot, or another "
    "tenant's. 429: past a quota, and 503: the host is full, both with Retry-After. 501: not supported."
)


@cache
def document() -> Document:
    """Returns the description, which is built once."""
    types = [shapes.Error, *(route.gives for route in ROUTES if route.gives)]
    types += [route.takes for route in ROUTES if route.takes and route.method != "GET"]
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in dict.fromkeys(types)],
        ref_template="#/components/schemas/{model}",
    )
    contents = {kind: {"application/json": {"schema": schema}} for (kind, _), schema in found.items()}
    paths: dict[str, Document] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, contents)
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "vmpool", "version": __version__, "description": _ABOUT},
        "security": [{name: []} for name in schemes],
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": schemes},
    }


def _operation(route: Route, contents: dict[Any, Document]) -> Document:
    body = {"content": contents[route.gives]} if route.gives else {}
    responses = {str(status): {"description": HTTPStatus(status).phrase, **body} for status in route.statuses}
    operation: Document = {
        "operationId": route.handler.__name__ + ("_v1" if route.is_old else ""),
        "description": route.handler.__doc__ or "",
        "deprecated": route.is_old,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"\{(\w+)\}", route.path)
        ],
        "responses": responses | {"default": {"description": _ERRORS, "content": contents[shapes.Error]}},
    }
    if route.takes and route.method == "GET":
        fields = route.takes.model_json_schema()["properties"].items()
        operation["parameters"] += [
            {"name": name, "in": "query", "schema": schema} for name, schema in fields
        ]
    elif route.takes:
        operation["requestBody"] = {"content": contents[route.takes]}
    return operation
