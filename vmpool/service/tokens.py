"""Bearer tokens. Only a hash is stored; 192 random bits need no slow one."""

import hashlib
import json
import re
import secrets
import time
from typing import Any

from vmpool.errors import BadRequest
from vmpool.service.caller import Caller
from vmpool.service.store import Store
from vmpool.text import printable

_PREFIX = "vmp_"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")


def _hash(token: str) -> str:
    return hashlib.sha256(token.removeprefix(_PREFIX).encode(errors="replace")).hexdigest()


class Tokens:
    def __init__(self, store: Store) -> None:
        self._store = store

    def create(self, name: str, caller: Caller) -> str:
        for word in (name, caller.tenant):
            if not _NAME.fullmatch(word):
                raise BadRequest(
                    f"`{printable(word, 80)}` is no valid name. Use up to 64 letters, digits and _.@-"
                )
        token = _PREFIX + secrets.token_hex(24)
        pools = None if caller.pools is None else json.dumps(sorted(caller.pools))
        row = (name, _hash(token), caller.tenant, pools, caller.admin, caller.may_list, time.time())
        if not self._store.execute(
            "INSERT OR IGNORE INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?) RETURNING 1", *row
        ):
            raise BadRequest(f"A token named {name} exists. Choose another name, or revoke that one first.")
        return token

    def revoke(self, name: str) -> None:
        if not self._store.execute("DELETE FROM tokens WHERE name = ? RETURNING 1", printable(name)):
            raise BadRequest(f"No token is named {printable(name, 80)}. `vmpool token list` shows them.")

    def describe_all(self) -> list[dict[str, Any]]:
        rows = self._store.execute(
            "SELECT name, tenant, pools, admin, may_list, created_at FROM tokens ORDER BY 1"
        )
        return [
            {
                "name": name,
                "tenant": tenant,
                "pools": pools and json.loads(pools),
                "admin": bool(admin),
                "may_list": bool(may_list),
                "created_at": created_at,
            }
            for name, tenant, pools, admin, may_list, created_at in rows
        ]

    def verify(self, token: str) -> tuple[str, Caller] | None:
        """Gives a valid token's name and rights."""
        query = "SELECT name, tenant, pools, admin, may_list FROM tokens WHERE sha256 = ?"
        for name, tenant, pools, admin, may_list in self._store.execute(query, _hash(token)):
            allowed = None if pools is None else frozenset(json.loads(pools))
            return name, Caller(tenant, allowed, bool(admin), bool(admin or may_list))
        return None
