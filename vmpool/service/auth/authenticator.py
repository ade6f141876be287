"""Tells who a token stands for, holds tenants to their rate, and ends the calls of a token that lapses."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from vmpool.audit.log import AuditLog
from vmpool.config import LiveConfig
from vmpool.errors import AtCapacity, HostError, NotAllowed
from vmpool.host.bucket import Bucket
from vmpool.limits import MAX_TOKEN_BYTES
from vmpool.service.caller import Caller
from vmpool.service.auth.keys import PREFIX, Keys
from vmpool.service.quotas import Quotas
from vmpool.service.auth.tokens import Tokens

if TYPE_CHECKING:
    from vmpool.service.auth.oauth import JwtVerifier

_RECHECK_S = 0.5


class Access:
    def __init__(
        self, config: LiveConfig, tokens: Tokens, keys: Keys, quotas: Quotas, audit: AuditLog
    ) -> None:
        self.keys = keys
        self.learn_new_tokens: Callable[[], Awaitable[object]] | None = None
        self.counted = Counter[str]()
        """The calls of each tenant that has a rate, until somebody takes them away."""
        self._quotas = quotas
        self._audit = audit
        self._refusals = Bucket(1, 100)
        self.tokens = tokens
        self._config = config
        self._issuer: JwtVerifier | None = None
        self._paid_at: dict[str, float] = {}
        self._live: dict[str, set[asyncio.Timeout]] = {}
        self._recheck: asyncio.TimerHandle | None = None

    def follow_config(self) -> None:
        if not (oauth := self._config.now.oauth):
            self._issuer = None
        elif not self._issuer or self._issuer.config != oauth:
            from vmpool.service.auth.oauth import JwtVerifier

            self._issuer = JwtVerifier(oauth, self._issuer)

    async def identify(self, token: str) -> Caller:
        try:
            if issuer := self._issuer_of(token):
                await issuer.learn_keys_for(token)
            elif self.learn_new_tokens and not self.tokens.find(token):
                await self.learn_new_tokens()
            return self._verify(token)
        except NotAllowed:
            self.note_refusal()
            raise

    def note_refusal(self) -> None:
        """Anybody can cause these, and must not be able to fill the log."""
        if self._refusals.take():
            self._audit.add("bad_token")

    def check_rate(self, caller: Caller) -> None:
        """A second's worth may come at once. An admin is never held back from stopping an overload."""
        if caller.admin or not (per_s := self._quotas.of(caller.tenant).requests_per_s):
            return
        now = time.monotonic()
        paid_at = max(self._paid_at.get(caller.tenant, now), now) + 1 / per_s
        if (wait_s := paid_at - now - max(1, 1 / per_s)) > 1e-6:
            wait_s = round(wait_s + 0.005, 2)
            problem = f"You are past your quota of {per_s:g} requests a second. Try again in {wait_s:g} s."
            raise AtCapacity(problem, wait_s, "rate")
        self._paid_at[caller.tenant] = paid_at
        self.counted[caller.tenant] += 1

    def charge(self, tenant: str, calls: int) -> None:
        """For calls that other nodes took."""
        if per_s := self._quotas.of(tenant).requests_per_s:
            now = time.monotonic()
            self._paid_at[tenant] = max(self._paid_at.get(tenant, now), now) + calls / per_s

    @asynccontextmanager
    async def while_valid(self, token: str) -> AsyncIterator[None]:
        """Cancels the block, and raises NotAllowed, soon after the token expires or is revoked."""
        fuse = asyncio.timeout(None)
        try:
            async with fuse:
                self._live.setdefault(token, set()).add(fuse)
                self._recheck = self._recheck or asyncio.get_running_loop().call_later(_RECHECK_S, self._look)
                try:
                    yield
                finally:
                    self._live[token].discard(fuse)
                    if not self._live[token]:
                        del self._live[token]
        except TimeoutError:
            if not fuse.expired():
                raise
            raise NotAllowed("The token expired or was revoked during the call, which was stopped.") from None

    def tidy(self) -> None:
        now = time.monotonic()
        self._paid_at = {tenant: paid_at for tenant, paid_at in self._paid_at.items() if paid_at > now}
        self.counted.clear()
        self.tokens.drop_expired()

    def _issuer_of(self, token: str) -> "JwtVerifier | None":
        return self._issuer if "." in token and len(token) <= MAX_TOKEN_BYTES and token.isascii() else None

    def _verify(self, token: str) -> Caller:
        issuer = self._issuer_of(token)
        if not (caller := issuer.verify(token) if issuer else self.tokens.find(token)):
            raise NotAllowed("The token is unknown or revoked. Make one with `vmpool token create NAME`.")
        if caller.expires_at is not None and caller.expires_at <= time.time():
            raise NotAllowed("The token has expired. Get a new one.")
        return caller

    def _look(self) -> None:
        """Polls, because `vmpool token revoke` works on the state and not through the daemon."""
        loop = asyncio.get_running_loop()
        self._recheck = loop.call_later(_RECHECK_S, self._look) if self._live else None
        for token, fuses in self._live.items():
            try:
                # A key is good only on the routes that ask for one, so `identify` does not know it.
                (self.keys.verify if token.startswith(PREFIX) else self._verify)(token)
            except HostError:
                return
            except NotAllowed:
                for fuse in fuses:
                    if not fuse.expired():
                        fuse.reschedule(loop.time())
