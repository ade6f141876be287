"""Who is asking."""

from dataclasses import dataclass

from vmpool.errors import NotAllowed


@dataclass(frozen=True)
class Caller:
    tenant: str
    pools: frozenset[str] | None = None
    """None stands for every pool."""
    admin: bool = False
    may_list: bool = True

    def may_use(self, pool: str) -> bool:
        return self.pools is None or pool in self.pools

    def consents(self, asked: bool) -> bool:
        """To running a saved sandbox on a runtime below the minimum version."""
        if asked and not self.admin:
            raise NotAllowed("Only root or an admin token may accept an old runtime.")
        return asked

    def may_reach(self, tenant: str, pool: str) -> bool:
        return (self.admin or tenant == self.tenant) and self.may_use(pool)
