"""Defines the lease: the stored record of a sandbox. Its fields are keys in state.db and in manifests."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from vmpool.errors import NotAllowed, SandboxGone


class Holder(TypedDict):
    """Describes who was given a key."""

    sha256: str | None
    """Of its stored token. None for other callers, whom the remaining fields describe."""
    tenant: str
    name: str | None
    expires_at: float | None


class Reach(TypedDict):
    """Records what a sandbox's pool let it reach at the time of a snapshot."""

    allow: list[str]
    deny: list[str]
    secrets: list[str]


@dataclass(frozen=True)
class Lease:
    """Holds all that a later daemon needs to serve a sandbox. Only `SandboxManager` replaces it."""

    id: str
    machine: str
    tenant: str
    pool: str
    created_at: float
    expires_at: float
    idle_timeout_s: float
    env: dict[str, str]
    labels: dict[str, str]
    memory_mib: int
    disk_mib: int
    max_processes: int
    idle_not_before: float = 0
    allow: list[str] | None = None
    """None stands for all that the pool allows."""
    deny: list[str] = field(default_factory=list)
    secrets: list[str] | None = None
    """The most of its pool's secrets that it gets. None stands for all."""
    saved_reach: Reach | None = None
    """Only a snapshot has it, and none of version 1."""
    urls: dict[str, int] = field(default_factory=dict)
    """The port of each key."""
    url_address: str | None = None
    url_holders: dict[str, Holder] = field(default_factory=dict)
    """For each key that an end user was given, the token with which it lapses."""
    paused_s: float = 0
    """The time since its creation that does not count towards its lifetime."""
    named_lifetime: bool | None = None
    """Whether its owner chose the lifetime. Version 1 did not say, and there a short one counts as chosen."""
    paused_by_user: bool = False
    """It holds until an explicit resume, so that a mere look at the sandbox cannot lead to its end."""
    call: str | None = None
    """The name of the call that made it, so that a repeat of that call makes no other."""
    once: bool = False
    """Whether it is a one-shot, which ends with that call."""
    cut: str | None = None
    """Why its network was taken away."""
    quarantine: str | None = None
    """Why it is kept as evidence."""
    deadline: float | None = None
    """When its time-out ends. A sandbox that has one never counts as idle."""
    term_s: float = 0
    """The length of that time-out."""
    pauses_at_deadline: bool = False
    keys: dict[str, Holder] = field(default_factory=dict)
    keys_wake: bool = False
    """Whether a key's call or a visitor resumes it."""
    public_ports: bool = False
    port_secret: str = ""
    """Follows the id in the name that opens its public ports, since the id alone is in logs."""
    wants_sudo: bool = False
    alias: str | None = None
    """The name under which its pool or snapshot was asked for."""

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Lease":
        """Reads a lease of any version. What version 1 said of idling is now the pool's to say."""
        return cls(**{name: value for name, value in fields.items() if name != "pauses_when_idle"})

    def check_not_quarantined(self) -> None:
        """Raises if the sandbox is kept as evidence."""
        if self.quarantine:
            raise self.quarantined()

    def check_not_cut(self) -> None:
        """Raises if the sandbox's network was cut."""
        if self.cut:
            raise NotAllowed(
                f"This sandbox's network was cut, because {self.cut}. Only an admin can restore it."
            )

    def quarantined(self) -> SandboxGone:
        """Returns the error for a call to a quarantined sandbox."""
        return SandboxGone(
            f"Sandbox {self.id} is quarantined, because {self.quarantine}. "
            "Only an admin can resume or remove it; create a new sandbox.",
            "quarantined",
        )

    @property
    def variables(self) -> dict[str, str]:
        """Gives the variables for all that runs in it. One from E2B's API also has E2B's own."""
        if not self.port_secret:
            return self.env
        identity = {"E2B_SANDBOX_ID": self.id + self.port_secret, "E2B_TEMPLATE_ID": self.alias or self.pool}
        return {"E2B_SANDBOX": "true", **identity, **self.env}

    @property
    def lifetime_s(self) -> float:
        return self.expires_at - self.created_at - self.paused_s

    def without_access(self) -> "Lease":
        """Returns a lease for a copy, which none of this sandbox's URLs and keys opens."""
        return replace(
            self, urls={}, url_address=None, url_holders={}, keys={}, port_secret="", paused_by_user=False
        )

    def without_urls(self, keys: Collection[str]) -> "Lease":
        """Returns a lease in which the URLs with these keys are revoked."""
        urls = {key: port for key, port in self.urls.items() if key not in keys}
        holders = {key: holder for key, holder in self.url_holders.items() if key in urls}
        return replace(self, urls=urls, url_holders=holders)

    def with_deadline_in(self, seconds: float) -> "Lease":
        """Returns a lease whose time-out starts now."""
        return replace(self, deadline=time.time() + seconds, term_s=seconds)
