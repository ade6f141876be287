"""The records of a sandbox: its lease while it exists, and its end afterwards."""

import time
from dataclasses import dataclass, field
from typing import Any, TypedDict

from vmpool.errors import NotAllowed, SandboxGone
from vmpool.saved.shelf import Saved


class Holder(TypedDict):
    """Who was given a key."""

    sha256: str | None
    """Of its stored token. None for other callers, whom the remaining fields describe."""
    tenant: str
    name: str | None
    expires_at: float | None


@dataclass
class Lease:
    """A claim. It holds all that a later daemon needs to serve the sandbox."""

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
    urls: dict[str, int] = field(default_factory=dict)
    """The port of each key."""
    url_address: str | None = None
    pauses_when_idle: bool = False
    paused_s: float = 0
    call: str | None = None
    """The name of the call that made it, so that a repeat of that call makes no other."""
    once: bool = False
    """Whether it ends with that call."""
    cut: str | None = None
    """Why its network was taken away."""
    quarantine: str | None = None
    """Why it is kept as evidence."""
    deadline: float | None = None
    """When its term ends. A sandbox that has a term never counts as idle."""
    term_s: float = 0
    pauses_at_deadline: bool = False
    keys: dict[str, Holder] = field(default_factory=dict)
    keys_wake: bool = False
    """Whether a key's call or a visitor resumes it."""
    public_ports: bool = False
    wants_sudo: bool = False
    alias: str | None = None
    """The name under which its pool or snapshot was asked for."""

    def check_not_quarantined(self) -> None:
        if self.quarantine:
            raise self.quarantined()

    def check_not_cut(self) -> None:
        if self.cut:
            raise NotAllowed(
                f"This sandbox's network was cut, because {self.cut}. Only an admin can restore it."
            )

    def quarantined(self) -> SandboxGone:
        return SandboxGone(
            f"Sandbox {self.id} is quarantined, because {self.quarantine}. "
            "Only an admin can resume or remove it; create a new sandbox.",
            "quarantined",
        )

    @property
    def lifetime_s(self) -> float:
        return self.expires_at - self.created_at - self.paused_s


def term_of(seconds: float) -> dict[str, Any]:
    """A lease's fields for a term that starts now."""
    return {"deadline": time.time() + seconds, "term_s": seconds}


def lease_of(saved: Saved) -> Lease:
    return Lease(**saved.manifest.lease)


@dataclass(frozen=True)
class End:
    id: str
    tenant: str
    pool: str
    labels: dict[str, str]
    reason: str
    detail: str
    keys: dict[str, Holder] = field(default_factory=dict)

    def as_error(self) -> SandboxGone:
        return SandboxGone(
            f"Sandbox {self.id} is gone: {self.detail}. "
            "Its variables and files are lost; create a new sandbox.",
            self.reason,
        )
