"""Gives each tenant a share of the audit log, so that none can push the others' records out at once."""

import time

from vmpool.config import LiveConfig
from vmpool.errors import AtCapacity

_HOUR_S = 3600
_END_USERS_IN_A_SHARE = 16


class Shares:
    """Holds each tenant, and each end user's token, to a rate of bytes. An hour's worth may come at once."""

    def __init__(self, config: LiveConfig) -> None:
        self._config = config
        self._paid_at: dict[tuple[str, str | None], float] = {}

    def charge(self, tenant: str, token: str | None, count: int) -> None:
        """Counts the bytes of a record."""
        now, cost_s = time.monotonic(), _HOUR_S * count / (self._config.now.audit.tenant_mib_per_hour * 2**20)
        self._paid_at[tenant, None] = max(self._paid_at.get((tenant, None), now), now) + cost_s
        if token:
            paid_at = max(self._paid_at.get((tenant, token), now), now)
            self._paid_at[tenant, token] = paid_at + _END_USERS_IN_A_SHARE * cost_s

    def check(self, tenant: str, end_users_token: str | None) -> None:
        """Raises AtCapacity while the tenant, or this end user, has used up their share."""
        paid_at = max(self._paid_at.get((tenant, token), 0) for token in (None, end_users_token))
        if (wait_s := paid_at - time.monotonic() - _HOUR_S) > 0:
            wait_s = round(wait_s + 0.005, 2)
            problem = "You have used up your share of the audit log (audit.tenant_mib_per_hour)."
            raise AtCapacity(f"{problem} Try again in {wait_s:g} s.", wait_s, "rate")

    def tidy(self) -> None:
        """Forgets those that owe nothing."""
        now = time.monotonic()
        self._paid_at = {key: paid_at for key, paid_at in self._paid_at.items() if paid_at > now}
