"""Decides which pools a caller may make sandboxes in.

A pool with secrets or a snapshot hands those to every caller, so a token gets it only by name.
"""

from vmpool.config import LiveConfig
from vmpool.service.caller import OAUTH_PREFIX, Caller
from vmpool.service.store import Store


class PoolAccess:
    """Adds to a caller's own list of pools the rule for those that must be named."""

    def __init__(self, config: LiveConfig, store: Store) -> None:
        self._config = config
        self._store = store

    def record_old_grants(self) -> None:
        """Lets the tokens from before that rule keep the pools that there are at the first start after it."""
        if self._store.execute("SELECT 1 FROM pools_of_old_tokens WHERE pool IS NULL"):
            for name in self._config.now.pools.keys() - self._open_pools():
                self._store.execute("INSERT INTO pools_of_old_tokens VALUES (?)", name)
            self._store.execute("DELETE FROM pools_of_old_tokens WHERE pool IS NULL")

    def may_claim(self, caller: Caller, name: str) -> bool:
        """Tells whether a caller may make sandboxes in a pool. An unnamed one must be this node's."""
        if caller.pools is not None or caller.admin or caller.token is None:
            return caller.may_use(name)
        if (pool := self._config.now.pools.get(name)) and pool.is_open:
            return True
        if caller.only_open_pools or caller.tenant.startswith(OAUTH_PREFIX):
            return False
        return bool(self._store.execute("SELECT 1 FROM pools_of_old_tokens WHERE pool = ?", name))

    def may_have_secrets(self, caller: Caller, name: str) -> bool:
        """Tells whether a caller's new sandbox gets the secrets that its pool has, or is given later."""
        is_named = caller.pools is not None or caller.admin or caller.token is None
        return is_named or not ((pool := self._config.now.pools.get(name)) and pool.is_open)

    def _open_pools(self) -> set[str]:
        return {name for name, pool in self._config.now.pools.items() if pool.is_open}
