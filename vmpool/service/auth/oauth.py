"""Checks an OAuth issuer's access tokens: JWTs, against the keys that it publishes."""

import asyncio
import json
import logging
import time
from typing import Any
from urllib.parse import urlsplit

import jwt

from vmpool.config import OauthConfig
from vmpool.config.fields import check_trusted_url
from vmpool.errors import HostError, NotAllowed
from vmpool.host.http import streamed_request
from vmpool.host.tasks import start_thread
from vmpool.service.caller import OAUTH_PREFIX, Caller, LacksScope
from vmpool.text import printable

log = logging.getLogger(__name__)

_LIST_SCOPE = "vmpool:list"
_ALGORITHMS = [*(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA"]
_FETCH_S, _MAX_DOCUMENT_BYTES = 5, 1 << 20
_SOONEST_FETCH_S, _KEYS_LAST_S = 10, 600
_REQUIRED = {"require": ["exp", "iss", "aud"]}
_CLOCK_SKEW_S = 30
_MAX_REMEMBERED = 1024


class JwtVerifier:
    """Verifies one issuer's JWTs, and caches its keys and the outcomes."""

    def __init__(self, config: OauthConfig, earlier: "JwtVerifier | None" = None) -> None:
        self.config = config
        self._keys: list[dict[str, Any]] = []
        self._fetched_at = -float("inf")
        self._fetching: asyncio.Future[list[dict[str, Any]]] | None = None
        self._verified: dict[str, Caller] = {}
        if earlier and (earlier.config.issuer, earlier.config.jwks_url) == (config.issuer, config.jwks_url):
            self._keys = earlier._keys

    async def learn_keys_for(self, token: str) -> None:
        """Fetches the issuer's keys if they are due, and waits only if this token's key is unknown.

        However many ask, the issuer gets a request only every few seconds.
        """
        is_known = token in self._verified or bool(self._keys_for(token))
        age_s = time.monotonic() - self._fetched_at
        if not self._fetching and age_s > (_KEYS_LAST_S if is_known else _SOONEST_FETCH_S):
            self._fetched_at = time.monotonic()
            self._fetching = start_thread(lambda: _fetch_keys(self.config))
            self._fetching.add_done_callback(self._fetched)
        if self._fetching and not is_known:
            await asyncio.wait([self._fetching], timeout=3 * _FETCH_S)
        if not self._keys:
            raise HostError("The OAuth issuer's keys cannot be fetched. Try again, or see the daemon's log.")

    def verify(self, token: str) -> Caller:
        """Returns who a JWT stands for, or raises NotAllowed. Its `expires_at` is left to check."""
        if token not in self._verified:
            caller = self._as_caller(self._claims(token), token)
            if len(self._verified) >= _MAX_REMEMBERED:
                del self._verified[next(iter(self._verified))]
            self._verified[token] = caller
        return self._verified[token]

    def _fetched(self, fetching: asyncio.Future[list[dict[str, Any]]]) -> None:
        self._fetching = None
        if error := fetching.exception():
            # The keys that are known stay, so that an outage of the issuer's is none of ours.
            log.error("Cannot fetch the keys of %s: %s", self.config.issuer, printable(str(error), 300))
        elif fetching.result() != self._keys:
            self._keys = fetching.result()
            self._verified.clear()

    def _keys_for(self, token: str) -> list[dict[str, Any]]:
        try:
            header = jwt.get_unverified_header(token)
        except (jwt.PyJWTError, ValueError, RecursionError):
            raise NotAllowed("The token is neither one of vmpool's nor a JWT.") from None
        if (algorithm := header.get("alg")) not in _ALGORITHMS:
            raise NotAllowed("The JWT is not signed with a public-key algorithm.")
        return [
            {**key, "alg": algorithm}
            for key in self._keys
            if header.get("kid") in (None, key.get("kid")) and key.get("alg", algorithm) == algorithm
        ]

    def _claims(self, token: str) -> dict[str, Any]:
        problem, audience = "its key is not one of the issuer's", self.config.audience or self.config.resource
        expected: dict[str, Any] = {"options": _REQUIRED, "issuer": self.config.issuer, "audience": audience}
        for key in self._keys_for(token):
            try:
                return jwt.decode(token, jwt.PyJWK(key), [key["alg"]], leeway=_CLOCK_SKEW_S, **expected)
            except (jwt.PyJWTError, ValueError, TypeError) as error:
                problem = printable(str(error), 200)
        raise NotAllowed(f"The JWT is refused: {problem}.")

    def _as_caller(self, claims: dict[str, Any], token: str) -> Caller:
        config = self.config
        granted = claims.get("scope", claims.get("scp", ""))
        scopes = granted.split() if isinstance(granted, str) else granted if isinstance(granted, list) else []
        if config.scope and not _is_granted(config.scope, scopes):
            raise LacksScope(f"The JWT lacks the scope `{config.scope}`.")
        name = claims.get(config.tenant_claim)
        if not (isinstance(name, str) and 0 < len(name) <= 255 and name.isprintable()):
            raise NotAllowed(f"The JWT has no claim `{config.tenant_claim}` that could name a tenant.")
        pools = None if config.pools is None else frozenset(config.pools)
        tenant, may_list = OAUTH_PREFIX + name, _is_granted(config.list_scope or _LIST_SCOPE, scopes)
        return Caller(tenant, pools, may_list=may_list, expires_at=float(claims["exp"]), token=token)


def _is_granted(scope: str, granted: list[Any]) -> bool:
    """Tells whether a token has a scope. Entra ID is asked for `api://APP/NAME`, and grants `NAME`."""
    return scope in granted or (scope.startswith("api://") and scope.rpartition("/")[2] in granted)


def _fetch(url: str) -> dict[str, Any]:
    with streamed_request("GET", url, _FETCH_S) as response:
        if response.status_code != 200:
            raise LookupError(f"{url} gave HTTP {response.status_code}")
        return dict(json.loads(response.raw.read(_MAX_DOCUMENT_BYTES, decode_content=True)))


def _find_keys_url(issuer: str) -> str:
    parts = urlsplit(issuer)
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    try:
        metadata = _fetch(f"{origin}{path}/.well-known/openid-configuration")
    except LookupError:
        metadata = _fetch(f"{origin}/.well-known/oauth-authorization-server{path}")
    if metadata.get("issuer") != issuer:
        raise ValueError(f"it calls itself {metadata.get('issuer')!r}; set oauth.issuer to exactly that")
    url: str = metadata["jwks_uri"]
    check_trusted_url(url.partition("?")[0])
    return url


def _fetch_keys(config: OauthConfig) -> list[dict[str, Any]]:
    keys = _fetch(config.jwks_url or _find_keys_url(config.issuer))["keys"]
    return [key for key in keys if key.get("use", "sig") == "sig"]
