"""Knows each pool's network policy, and how a caller may narrow it."""

from vmpool.config import Config, PoolConfig
from vmpool.errors import BadRequest, NotAllowed
from vmpool.gateway.messages import SandboxPolicy
from vmpool.policy.decision import Rules
from vmpool.policy.rules import Rule, expand, in_words
from vmpool.saved.lease import Lease, Reach


class Policies:
    """Holds the rules of one configuration's pools."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._rules = {name: config.rules_of(pool) for name, pool in config.pools.items()}
        self._texts = {name: rules.as_text() for name, rules in self._rules.items()}

    def narrow(
        self, pool: str, allow: list[str] | None, deny: list[str] | None
    ) -> tuple[list[str] | None, list[str]]:
        """Checks a caller's rules against the pool's, and returns a lease's `allow` and `deny`.

        An `allow` of None stands for all that the pool allows.
        """
        allowed = None if allow is None else self._parse("allow", allow)
        for rule in allowed or ():
            if not self._rules.get(pool, Rules(())).cover(rule):
                raise NotAllowed(
                    f"The pool `{pool}` does not allow `{rule}`, and a sandbox can only have less than its "
                    f"pool. The pool allows {in_words(self._pool_texts(pool)[0])}."
                )
        denied = [str(rule) for rule in self._parse("deny", deny)] if deny else []
        return None if allowed is None else [str(rule) for rule in allowed], denied

    def allowed(self, lease: Lease) -> list[str]:
        """Returns the rules that say what a sandbox may reach."""
        if lease.cut:
            return []
        return self._pool_texts(lease.pool)[0] if lease.allow is None else lease.allow

    def for_gateway(self, lease: Lease) -> SandboxPolicy:
        """Returns all that the gateway enforces for a sandbox. One whose pool is gone gets nothing."""
        pool = self._config.pools.get(lease.pool) or PoolConfig()
        pool_allow, pool_deny = self._pool_texts(lease.pool)
        return SandboxPolicy(
            pool_allow=pool_allow,
            pool_deny=pool_deny,
            allow=self.allowed(lease),
            deny=lease.deny,
            secrets=self._secrets_of(lease),
            max_connections=pool.max_connections,
            bytes_per_s=pool.bandwidth_mib_s and pool.bandwidth_mib_s * (1 << 20),
        )

    def reach_of(self, lease: Lease) -> Reach:
        """Returns what a sandbox has through its pool now, for a snapshot of it."""
        allow = self._pool_texts(lease.pool)[0] if lease.allow is None else lease.allow
        if lease.pool not in self._config.pools:
            allow = []
        return Reach(allow=allow, deny=self._pool_texts(lease.pool)[1], secrets=self._secrets_of(lease))

    def _secrets_of(self, lease: Lease) -> list[str]:
        pool = self._config.pools.get(lease.pool) or PoolConfig()
        return [name for name in pool.secrets if lease.secrets is None or name in lease.secrets]

    def _pool_texts(self, pool: str) -> list[list[str]]:
        return self._texts.get(pool, [[], []])

    def _parse(self, key: str, texts: list[str]) -> tuple[Rule, ...]:
        try:
            return expand(texts, self._config.hosts)
        except ValueError as error:
            raise BadRequest(f"Bad {key}: {error}.") from None
