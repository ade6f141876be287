"""Describes a method in one place: the decorator on its handler."""

import enum
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from vmpool.rpc.requests import Request

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


class Route(enum.Enum):
    """Says which nodes of a cluster serve a call."""

    HERE = enum.auto()
    OWNER = enum.auto()
    """The node of the sandbox that the request names, or this one if it names none."""
    PLACED = enum.auto()
    """As OWNER, but without a sandbox it goes to a node that has room for a new one."""
    ALL = enum.auto()
    """Every node that is not gone. Their lists are joined."""
    REACHABLE = enum.auto()
    """As ALL, but without waiting for a node that is silent."""
    SUMMED = enum.auto()
    """As REACHABLE, and their counts are added up."""
    EACH_OWNER = enum.auto()
    """The node of each sandbox that the request names, or every node if it names none."""
    BUILDER = enum.auto()
    """The node of the build that the request names."""


class Audit(enum.Enum):
    """Says how a call reaches the audit log."""

    BEFORE_WORK = enum.auto()
    """It is refused if its record cannot be written."""
    BEST_EFFORT = enum.auto()
    """It starts no work, and so is taken even when the log cannot be written."""
    IF_FAILED = enum.auto()
    """It only reads, and is recorded only if it fails."""


@dataclass
class Method:
    """Holds all that is known of a method. As a decorator, it registers the method with its handler."""

    name: str
    request: type[Request] = Request
    """By default, the annotation of the handler's parameter `request`."""
    who: Literal["anybody", "tenant", "admin"] = "anybody"
    """`tenant` keeps out tokens for one sandbox or label, which could else undo their maker's limits."""
    route: Route = Route.OWNER
    audit: Audit = Audit.BEFORE_WORK
    idempotent: bool = True
    """Whether it is harmless to repeat, or knows its earlier try by the call's id."""
    uploads: bool = False
    """Whether a stream of bytes follows the request."""
    endless: bool = False
    """Whether it lasts as long as its connection, so that nobody should wait for it."""

    def __call__(self, handler: Handler) -> Handler:
        self.handler: Callable[..., Awaitable[Any]] = handler
        if self.request is Request:
            self.request = handler.__annotations__["request"]
        METHODS[self.name] = self
        return handler


METHODS: dict[str, Method] = {}
"""By name. Importing `vmpool.service.api.dispatch` fills it."""
