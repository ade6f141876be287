"""Defines the daemon's orders to the gateway, and the gateway's reports to the daemon."""

from dataclasses import dataclass, field
from typing import TypedDict


class SecretSettings(TypedDict):
    """These settings say where one secret may go, and hold its value."""

    hosts: list[str]
    header: str
    placeholder: str
    value: str


class SandboxPolicy(TypedDict):
    """This is all that the gateway enforces for one sandbox: its pool's rules, its own, and its limits."""

    pool_allow: list[str]
    pool_deny: list[str]
    allow: list[str]
    deny: list[str]
    secrets: list[str]
    max_connections: int
    bytes_per_s: float | None


# Orders


@dataclass(frozen=True)
class Configure:
    """Sets the configuration. It is the first order, and comes again at each reload.

    After a reload, a `SetPolicy` follows for each sandbox. `ports_url` and `in_cluster` never change.
    """

    resolvers: list[str]
    addresses: dict[str, str]
    trusted_pem: str | None
    ports_url: str | None
    in_cluster: bool
    secrets: dict[str, SecretSettings] = field(repr=False)
    authority_pem: str | None = field(repr=False)


@dataclass(frozen=True)
class Sync:
    """Asks for a reply once every connection that a new policy forbade has ended."""


@dataclass(frozen=True)
class Attach:
    """Starts a sandbox's session. `fd_names` says what each of the descriptors that come with it is."""

    sandbox_id: str
    policy: SandboxPolicy
    fd_names: list[str]


@dataclass(frozen=True)
class Detach:
    """Ends a sandbox's session, and all its connections."""

    sandbox_id: str


@dataclass(frozen=True)
class SetPolicy:
    """Replaces a sandbox's policy. The reply waits for the connections that this ends."""

    sandbox_id: str
    policy: SandboxPolicy


@dataclass(frozen=True)
class SetTunnel:
    """Hands over a tunnel to a sandbox's agent, as one descriptor to read and one to write."""

    sandbox_id: str
    outlives_connections: bool


@dataclass(frozen=True)
class ServeProxy:
    """Hands over a listener whose connections count as the sandbox's own, and get its proxy."""

    sandbox_id: str


@dataclass(frozen=True)
class CloseTunnel:
    """Closes a sandbox's tunnel, so that inbound connections wait for the next one."""

    sandbox_id: str


@dataclass(frozen=True)
class TakeDenials:
    """Asks what a sandbox was denied since the last time. The reply is `Denials`."""

    sandbox_id: str


@dataclass(frozen=True)
class SetUrls:
    """Replaces a sandbox's URLs, given as the port of each key. The reply waits for the clients it evicts."""

    sandbox_id: str
    ports: dict[str, int]


@dataclass(frozen=True)
class Listen:
    """Hands over the listening socket for sandboxes' URLs."""


@dataclass(frozen=True)
class ServeAuthorized:
    """Hands over a connection with one request for a sandbox's port, which the daemon has authorized."""

    sandbox_id: str
    port: int


@dataclass(frozen=True)
class ServeForwarded:
    """Hands over a connection that another node has forwarded, to be served like one to the listener."""


@dataclass(frozen=True)
class OwnerConnection:
    """Answers `FindOwner` with a connection to that node, or with no descriptor if no node has the key."""

    number: int


Order = (
    Configure
    | Sync
    | Attach
    | Detach
    | SetPolicy
    | SetTunnel
    | ServeProxy
    | CloseTunnel
    | TakeDenials
    | SetUrls
    | Listen
    | ServeAuthorized
    | ServeForwarded
    | OwnerConnection
)


# Reports


@dataclass(frozen=True)
class Decision:
    """Says that a destination was denied for `reason`, or allowed if that is None.

    `skipped` counts other decisions, which were past the rate and are not reported.
    """

    sandbox_id: str
    destination: str
    reason: str | None
    skipped: int


@dataclass(frozen=True)
class HasDenials:
    """Says that `TakeDenials` would now find something. It is sent before the guest learns of the denial."""

    sandbox_id: str


@dataclass(frozen=True)
class Denials:
    """Answers `TakeDenials` with the reason for each destination."""

    reasons: dict[str, str]
    more: int = 0
    """The attempts that found no room among those."""


@dataclass(frozen=True)
class TunnelDropped:
    """Says that a sandbox needs a new tunnel."""

    sandbox_id: str


@dataclass(frozen=True)
class InboundTraffic:
    """Says that a sandbox's port is in use, so that the daemon wakes or resumes it and brings its tunnel."""

    sandbox_id: str


@dataclass(frozen=True)
class FindOwner:
    """Asks for a connection to the node that has a URL's key. `OwnerConnection` repeats the number."""

    url_key: str
    number: int


Report = Decision | HasDenials | Denials | TunnelDropped | InboundTraffic | FindOwner
