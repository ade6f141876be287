"""Serves the methods on tokens."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vmpool import limits
from vmpool.errors import BadRequest, HostError, NotAllowed
from vmpool.rpc import requests
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method, Route
from vmpool.service.auth.pool_access import PoolAccess
from vmpool.service.auth.tokens import Tokens, rights_of, stored_hash
from vmpool.service.caller import Caller
from vmpool.service.peers import Peers
from vmpool.service.sandboxes.table import SandboxTable

_MINTED_TTL_S = 900


@dataclass(frozen=True)
class TokenHandlers:
    """Serves the methods that make, list and revoke tokens, and tells other nodes of each change."""

    tokens: Tokens
    sandboxes: SandboxTable
    pool_access: PoolAccess
    peers: Peers

    @Method("token.create", who="admin", route=Route.HERE, idempotent=False)
    async def create(self, context: Context, request: requests.NewToken) -> str:
        """Makes a named token."""
        await self.peers.fetch_tokens()
        return await self._published(self.tokens.create(request.name, rights_of(request)))

    @Method("token.list", who="admin", audit=Audit.IF_FAILED)
    async def list_all(self, context: Context, request: requests.Request) -> list[dict[str, Any]]:
        """Describes every token."""
        await self.peers.fetch_tokens()
        return self.tokens.describe_all()

    @Method("token.revoke", who="admin", audit=Audit.BEST_EFFORT, idempotent=False)
    async def revoke(self, context: Context, request: requests.Named) -> None:
        """Revokes a named token, and those that it minted."""
        await self.peers.fetch_tokens()
        self.tokens.revoke(request.name)
        await self._publish_revocation()

    @Method("token.mint", who="tenant")
    async def mint(self, context: Context, request: requests.Grant) -> str:
        """Makes a short-lived token for one sandbox or for labels, with no more rights than the caller."""
        minter, tenant = context.caller, context.caller.tenant
        if (request.sandbox is None) == (not request.labels):
            raise BadRequest("A minted token is for one sandbox or for labels. Give either.")
        if (ttl_s := request.ttl_s or _MINTED_TTL_S) > limits.MAX_MINTED_TTL_S:
            raise BadRequest(f"ttl_s may be at most {limits.MAX_MINTED_TTL_S}.")
        if not all(self.pool_access.may_claim(minter, name) for name in request.pools or ()):
            raise NotAllowed("A minted token cannot use a pool that its maker may not use.")
        if request.sandbox is not None:
            tenant = self.sandboxes.find(minter, request.sandbox).lease.tenant
        rights = Caller(
            tenant,
            frozenset(request.pools) if request.pools else minter.pools,
            may_list=minter.may_list,
            sandbox=request.sandbox,
            labels=request.labels or {},
            only_open_pools=not request.pools and (minter.only_open_pools or not stored_hash(minter)),
            expires_at=min(time.time() + ttl_s, minter.expires_at or float("inf")),
        )
        return await self._published(self.tokens.mint(minter, rights))

    @Method("token.revoke_minted", who="tenant", audit=Audit.BEST_EFFORT)
    async def revoke_minted(self, context: Context, request: requests.OnToken) -> None:
        """Revokes a minted token."""
        await self.peers.fetch_tokens()
        self.tokens.revoke_minted(context.caller, request.token)
        await self._publish_revocation()

    async def _published(self, token: str) -> str:
        # While NATS is away, the token works on this node, and is published later.
        with suppress(HostError):
            await self.peers.publish_tokens()
        return token

    async def _publish_revocation(self) -> None:
        try:
            await self.peers.publish_tokens()
        except HostError as error:
            raise HostError(
                f"The token is revoked on {self.peers.own_name}, and works on the other nodes until they "
                f"hear of that. {error}"
            ) from None
