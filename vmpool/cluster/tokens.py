"""Shares tokens. Two sets only grow, tokens and revocations, so nodes agree in whatever order they hear."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from vmpool.cluster.kv_mirror import KvMirror
from vmpool.cluster.nats_connection import NatsConnection, RecordTooLarge
from vmpool.errors import HostError
from vmpool.limits import MAX_MINTED_TTL_S
from vmpool.service.auth.tokens import COLUMNS, PLACEHOLDERS
from vmpool.service.store import Store

log = logging.getLogger(__name__)

_NAMES = COLUMNS.split(", ")
_LOOK_S = 1


class SharedTokens:
    """Copies tokens between state.db and NATS. Calls are checked against state.db, with or without NATS."""

    def __init__(self, store: Store, nats: NatsConnection) -> None:
        self._store = store
        self._nats = nats
        self._named = KvMirror(nats, "tokens", mirrored=False, on_load=self._unshare, on_record=self._take)
        self._minted = KvMirror(nats, "minted", MAX_MINTED_TTL_S + 3600, mirrored=False, on_record=self._take)
        self._lock = asyncio.Lock()

    async def catch_up(self) -> None:
        """Returns once all that other nodes have published is here, or NATS is found to be away."""
        await asyncio.gather(self._named.catch_up_patiently(), self._minted.catch_up_patiently())

    async def publish(self) -> None:
        """Sends what NATS lacks, or raises NatsUnavailable."""
        await self._nats.across_reconnections(self._publish)

    async def _publish(self) -> None:
        async with self._lock:
            revoked = self._store.execute("SELECT sha256, expires_at FROM revoked WHERE NOT shared")
            for sha256, expires_at in revoked:
                table = self._named if expires_at is None else self._minted
                await table.put(f"revoked.{sha256}", {"expires_at": expires_at})
                self._store.execute("UPDATE revoked SET shared = 1 WHERE sha256 = ?", sha256)
            for values in self._store.execute(f"SELECT {COLUMNS} FROM tokens WHERE NOT shared"):
                row = dict(zip(_NAMES, values, strict=True))
                table = self._named if row["parent"] is None else self._minted
                try:
                    await table.put(f"token.{row['sha256']}", row)
                except RecordTooLarge as error:
                    log.error("The token %s works only on this node. %s", row["name"], error)
                self._store.execute("UPDATE tokens SET shared = 1 WHERE sha256 = ?", row["sha256"])

    async def run(self) -> None:
        """Publishes for ever, since `vmpool token` also writes to state.db directly."""
        while True:
            with suppress(HostError):
                await self.publish()
            await asyncio.sleep(_LOOK_S)

    def _unshare(self) -> None:
        """Marks every row as unsent, since NATS may have lost it."""
        for table in ("tokens", "revoked"):
            self._store.execute(f"UPDATE {table} SET shared = 0")

    def _take(self, key: str, row: dict[str, Any]) -> None:
        kind, _, sha256 = key.partition(".")
        or_mark = "ON CONFLICT (sha256) DO UPDATE SET shared = 1"
        if kind == "revoked":
            self._store.execute(f"INSERT INTO revoked VALUES (?, ?, 1) {or_mark}", sha256, row["expires_at"])
        # A newer node's field may narrow a token's rights, so such a token does not work here.
        elif kind == "token" and not any(row[name] for name in row.keys() - _NAMES):
            if row["parent"] is not None and row["expires_at"] < time.time():
                return
            unless_revoked = "NOT EXISTS (SELECT 1 FROM revoked WHERE sha256 IN (?, ?))"
            values = f"SELECT {PLACEHOLDERS}, 1 WHERE {unless_revoked}"
            statement = f"INSERT INTO tokens ({COLUMNS}, shared) {values} {or_mark}"
            self._store.execute(statement, *map(row.get, _NAMES), sha256, row["parent"])
