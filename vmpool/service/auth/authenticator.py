"""Tells who a token stands for, and ends the calls of a token that lapses."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from vmpool.audit.log import AuditLog
from vmpool.config import LiveConfig
from vmpool.errors import HostError, NotAllowed
from vmpool.host.token_bucket import TokenBucket
from vmpool.limits import MAX_TOKEN_BYTES
from vmpool.service.auth.keys import PREFIX, SandboxKeys
from vmpool.service.auth.tokens import Tokens
from vmpool.service.caller import Caller

if TYPE_CHECKING:
    from vmpool.service.auth.oauth import JwtVerifier

_RECHECK_S = 0.5


class Authenticator:
    """Checks vmpool's own tokens and an issuer's JWTs."""

    def __init__(self, config: LiveConfig, tokens: Tokens, keys: SandboxKeys, audit: AuditLog) -> None:
        self._config = config
        self._tokens = tokens
        self._keys = keys
        self._audit = audit
        self._refusals = TokenBucket(1, 100)
        self._issuer: JwtVerifier | None = None
        self._live: dict[str, set[asyncio.Timeout]] = {}
        self._lent: dict[str, Caller] = {}
        self._recheck: asyncio.TimerHandle | None = None

    def follow_config(self) -> None:
        """Takes up the configured OAuth issuer."""
        if not (oauth := self._config.now.oauth):
            self._issuer = None
        elif not self._issuer or self._issuer.config != oauth:
            from vmpool.service.auth.oauth import JwtVerifier

            self._issuer = JwtVerifier(oauth, self._issuer)

    async def identify(self, token: str, fetch_tokens: Callable[[], Awaitable[None]]) -> Caller:
        """Returns who a token stands for, or raises NotAllowed.

        `fetch_tokens` asks a cluster for new ones.
        """
        try:
            if issuer := self._issuer_of(token):
                await issuer.learn_keys_for(token)
            elif not self._find(token):
                await fetch_tokens()
            return self._verify(token)
        except NotAllowed:
            self.note_refusal()
            raise

    @contextmanager
    def lending(self, caller: Caller) -> Iterator[str]:
        """Gives a token with a caller's rights, for a process of the daemon's. It lasts for the block."""
        token = secrets.token_hex(24)
        self._lent[token] = replace(caller, token=token)
        try:
            yield token
        finally:
            del self._lent[token]

    def note_refusal(self) -> None:
        """Records a bad credential. Anybody can cause these, so their rate in the log is bounded."""
        if self._refusals.take():
            self._audit.add("bad_token")

    @asynccontextmanager
    async def while_valid(self, token: str) -> AsyncIterator[None]:
        """Cancels the block, and raises NotAllowed, soon after the token expires or is revoked."""
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                self._live.setdefault(token, set()).add(timeout)
                if not self._recheck:
                    self._recheck = asyncio.get_running_loop().call_later(_RECHECK_S, self._check_live_tokens)
                try:
                    yield
                finally:
                    self._live[token].discard(timeout)
                    if not self._live[token]:
                        del self._live[token]
        except TimeoutError:
            if not timeout.expired():
                raise
            raise NotAllowed("The token expired or was revoked during the call, which was stopped.") from None

    def _find(self, token: str) -> Caller | None:
        return self._lent.get(token) or self._tokens.find(token)

    def _issuer_of(self, token: str) -> "JwtVerifier | None":
        return self._issuer if "." in token and len(token) <= MAX_TOKEN_BYTES and token.isascii() else None

    def _verify(self, token: str) -> Caller:
        issuer = self._issuer_of(token)
        if not (caller := issuer.verify(token) if issuer else self._find(token)):
            raise NotAllowed("The token is unknown or revoked. Make one with `vmpool token create NAME`.")
        if caller.expires_at is not None and caller.expires_at <= time.time():
            raise NotAllowed("The token has expired. Get a new one.")
        return caller

    def _check_live_tokens(self) -> None:
        """Polls, because `vmpool token revoke` works on the state and not through the daemon."""
        loop = asyncio.get_running_loop()
        self._recheck = loop.call_later(_RECHECK_S, self._check_live_tokens) if self._live else None
        for token, timeouts in self._live.items():
            try:
                # A key is good only on the routes that ask for one, so `identify` does not know it.
                (self._keys.verify if token.startswith(PREFIX) else self._verify)(token)
            except HostError:
                return
            except NotAllowed:
                for timeout in timeouts:
                    if not timeout.expired():
                        timeout.reschedule(loop.time())
