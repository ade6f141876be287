"""Describes why a sandbox ends, and what is remembered of it afterwards."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vmpool.errors import SandboxGone
from vmpool.saved.lease import Holder


class Cause(NamedTuple):
    """Says why a sandbox is to end."""

    reason: str
    """As `SandboxGone.reason` has it."""
    detail: str
    """A clause for people, such as "it was killed on request"."""


@dataclass(frozen=True)
class Tombstone:
    """Lets a late caller learn why a sandbox ended. Its fields are keys in state.db."""

    id: str
    tenant: str
    pool: str
    labels: dict[str, str]
    reason: str
    detail: str
    keys: dict[str, Holder] = field(default_factory=dict)

    def as_error(self) -> SandboxGone:
        """Returns the error for a call to the sandbox."""
        return SandboxGone(
            f"Sandbox {self.id} is gone: {self.detail}. "
            "Its variables and files are lost; create a new sandbox.",
            self.reason,
        )
