"""Stores bearer tokens. Only a hash is kept; 192 random bits need no slow one."""

import hashlib
import json
import re
import secrets
import time
from typing import Any

from vmpool.errors import AtCapacity, BadRequest
from vmpool.limits import MAX_MINTED_TOKENS
from vmpool.rpc.requests import NewToken
from vmpool.service.caller import Caller
from vmpool.service.store import Store
from vmpool.text import printable

PREFIX = "vmp_"
_CLOCKS_APART_S = 3600
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
_RIGHTS = (
    "tenant, pools, admin, may_list, may_build, sandbox, labels, metrics_only, expires_at, name, "
    "only_open_pools"
)
COLUMNS = f"sha256, created_at, parent, {_RIGHTS}"
PLACEHOLDERS = re.sub(r"\w+", "?", COLUMNS)
_REVOKE = "INSERT OR IGNORE INTO revoked SELECT sha256, iif(parent IS NULL, NULL, expires_at), 0 FROM tokens"


def _hash(token: str) -> str:
    return hashlib.sha256(token.removeprefix(PREFIX).encode(errors="replace")).hexdigest()


def stored_hash(caller: Caller) -> str | None:
    """Returns the hash of the caller's token, if that is one of vmpool's own."""
    return _hash(caller.token) if caller.token and caller.token.startswith(PREFIX) else None


def _caller(row: Any, token: str | None = None) -> Caller:
    fields = dict(zip(_RIGHTS.split(", "), row, strict=True))
    fields["pools"] = None if fields["pools"] is None else frozenset(json.loads(fields["pools"]))
    fields["labels"] = json.loads(fields["labels"])
    fields["may_list"] |= fields["admin"]
    for flag in ("admin", "may_list", "may_build", "metrics_only", "only_open_pools"):
        fields[flag] = bool(fields[flag])
    return Caller(**fields, token=token)


class Tokens:
    """Makes, finds and revokes the tokens in state.db."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def create(self, name: str, caller: Caller) -> str:
        """Makes a named token with these rights, and returns its text."""
        for word in (name, caller.tenant):
            if not _NAME.fullmatch(word):
                remedy = "Use up to 64 letters, digits and _.@-"
                raise BadRequest(f"`{printable(word, 80)}` is no valid name. {remedy}")
        if [caller.admin, caller.is_scoped, caller.metrics_only].count(True) > 1:
            raise BadRequest("A token is either an admin's, or for metrics, or for a sandbox or label.")
        if caller.may_build and (caller.is_scoped or caller.metrics_only):
            raise BadRequest("A token for metrics, a sandbox or a label cannot be allowed to build.")
        return self._insert(name, caller, None)

    def mint(self, minter: Caller, caller: Caller) -> str:
        """Makes a token that is revoked together with that of its minter."""
        count = "SELECT count(*) FROM tokens WHERE tenant = ? AND parent IS NOT NULL"
        if self._store.execute(count, caller.tenant)[0][0] >= MAX_MINTED_TOKENS:
            problem = f"The tenant has {MAX_MINTED_TOKENS} minted tokens, the limit. Give them less time."
            raise AtCapacity(problem, 30, "quota")
        return self._insert(f"minted-{secrets.token_hex(8)}", caller, stored_hash(minter) or "")

    def revoke(self, name: str) -> None:
        """Revokes a token by its name."""
        if not self._store.execute(f"{_REVOKE} WHERE name = ? RETURNING 1", printable(name)):
            raise BadRequest(f"No token is named {printable(name, 80)}. `vmpool token list` shows them.")

    def revoke_minted(self, caller: Caller, token: str) -> None:
        """Revokes a minted token. Another tenant's is left alone, with no sign that it exists."""
        statement = f"{_REVOKE} WHERE sha256 = ? AND parent IS NOT NULL AND (? OR tenant = ?)"
        self._store.execute(statement, _hash(token), caller.admin, caller.tenant)

    def drop_expired(self) -> None:
        """Deletes expired minted tokens.

        Named ones stay, so that an operator sees why one stopped working.
        """
        self._store.execute("DELETE FROM tokens WHERE parent IS NOT NULL AND expires_at < ?", time.time())
        self._store.execute("DELETE FROM revoked WHERE expires_at < ?", time.time() - _CLOCKS_APART_S)

    def describe_all(self) -> list[dict[str, Any]]:
        """Returns each token's name and rights."""
        found = []
        rows = self._store.execute(f"SELECT created_at, {_RIGHTS} FROM tokens ORDER BY name")
        for created_at, *rights in rows:
            fields = vars(caller := _caller(rights)) | {"pools": caller.pools and sorted(caller.pools)}
            del fields["token"], fields["by_key"], fields["has_a_scoped_token"]
            found.append({**fields, "created_at": created_at})
        return found

    def find(self, token: str) -> Caller | None:
        """Returns a token's rights. It may have expired."""
        return self.find_by_hash(_hash(token), PREFIX + token.removeprefix(PREFIX))

    def find_by_hash(self, sha256: str, shown: str) -> Caller | None:
        """Does as `find` does, for a caller who showed something else, such as a key."""
        rows = self._store.execute(f"SELECT {_RIGHTS} FROM tokens WHERE sha256 = ?", sha256)
        return _caller(rows[0], shown) if rows else None

    def _insert(self, name: str, caller: Caller, parent: str | None) -> str:
        token = PREFIX + secrets.token_hex(24)
        pools = None if caller.pools is None else json.dumps(sorted(caller.pools))
        rights = vars(caller) | {"name": name, "pools": pools, "labels": json.dumps(dict(caller.labels))}
        row = (_hash(token), time.time(), parent, *map(rights.get, _RIGHTS.split(", ")))
        unless_taken = "NOT EXISTS (SELECT 1 FROM tokens WHERE name = ?)"
        statement = f"INSERT INTO tokens ({COLUMNS}) SELECT {PLACEHOLDERS} WHERE {unless_taken} RETURNING 1"
        if not self._store.execute(statement, *row, name):
            raise BadRequest(f"A token named {name} exists. Choose another name, or revoke that one first.")
        return token


def rights_of(request: NewToken) -> Caller:
    """Returns the rights that a request asks for."""
    return Caller(
        request.tenant or request.name,
        frozenset(request.pools) if request.pools else None,
        labels=request.labels or {},
        only_open_pools=not request.pools,
        expires_at=request.ttl_s and time.time() + request.ttl_s,
        **request.model_dump(include={"admin", "may_list", "may_build", "sandbox", "metrics_only"}),
    )
