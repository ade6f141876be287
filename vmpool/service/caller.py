"""Describes who is asking, and what they may reach."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vmpool.errors import NotAllowed
from vmpool.saved.lease import Lease
from vmpool.service.store import Tombstone

OAUTH_PREFIX = "oauth:"
"""Begins a JWT's tenant. The colon keeps an issuer's names apart from those of vmpool's own tokens."""


class LacksScope(NotAllowed):
    """Says that a token is sound, and was not issued for this service's scope."""


@dataclass(frozen=True)
class Caller:
    """Holds the tenant and the rights of whoever makes a call."""

    tenant: str
    pools: frozenset[str] | None = None
    """None stands for every pool, though `PoolAccess` lets no token make sandboxes in some."""
    admin: bool = False
    may_list: bool = True
    sandbox: str | None = None
    """The only one that it reaches."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """It reaches only sandboxes that have all of these."""
    metrics_only: bool = False
    expires_at: float | None = None
    name: str | None = field(default=None, compare=False)
    """Of its token."""
    token: str | None = field(default=None, repr=False, compare=False)
    """What it showed. None for a user of the socket."""
    by_key: bool = False
    """Whether it came by a key of the sandbox, or as a visitor."""
    only_open_pools: bool = False
    """Whether a token without `pools` is too new to have kept any that must be named."""
    has_a_scoped_token: bool = False
    """Whether its key was given to a token for a sandbox or a label."""
    may_build: bool = False
    """Whether it may make and remove its tenant's templates and volumes. An admin always may."""

    @property
    def is_end_user(self) -> bool:
        """Tells whether its rights come from a token for one sandbox or label."""
        return self.has_a_scoped_token if self.by_key else self.is_scoped

    @property
    def is_scoped(self) -> bool:
        return self.sandbox is not None or bool(self.labels)

    def as_a_model(self) -> "Caller":
        """Returns its rights for the calls that a model makes. A model is never an admin."""
        return replace(self, admin=False) if self.admin else self

    def may_use(self, pool: str) -> bool:
        """Tells whether it may use a pool."""
        return self.pools is None or pool in self.pools

    def consents(self, asked: bool) -> bool:
        """Checks that it may accept a runtime below the minimum version, if it asks to."""
        if asked and not self.admin:
            raise NotAllowed("Only root or an admin token may accept an old runtime.")
        return asked

    def may_reach(self, owned: Lease | Tombstone) -> bool:
        """Tells whether a sandbox, a snapshot or a tombstone is within its rights."""
        return (
            (self.admin or owned.tenant == self.tenant)
            and self.may_use(owned.pool)
            and self.sandbox in (None, owned.id)
            and self.labels.items() <= owned.labels.items()
        )


DAEMON = Caller("the daemon", admin=True)
