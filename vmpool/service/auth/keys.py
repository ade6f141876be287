"""Keys: credentials for one sandbox, each of which lasts as long as the token that it was given to.

A lease keeps them whole, since a signature made with one can only be checked that way.
"""

import base64
import dataclasses
import hashlib
import secrets
import time
from collections.abc import Iterator
from hmac import compare_digest
from typing import Literal, NamedTuple

from vmpool.errors import AtCapacity, NotAllowed
from vmpool.limits import MAX_KEYS
from vmpool.saved.store import SavedStore
from vmpool.service.caller import Caller
from vmpool.saved.lease import Holder
from vmpool.service.lifecycle.manager import Roster
from vmpool.service.store import Store
from vmpool.service.auth.tokens import Tokens, stored_hash

PREFIX = "vmk_"


def traffic_key(key: str) -> str:
    """Opens a sandbox's ports, and does not lead back to the key."""
    return "vmt_" + hashlib.sha256(f"traffic:{key}".encode()).hexdigest()[:48]


class Credential(NamedTuple):
    """What somebody showed of a key."""

    kind: Literal["key", "traffic", "signature"]
    shown: str
    before: str = ""
    after: str = ""
    """A signature covers these two, with the key between them."""

    def fits(self, key: str) -> bool:
        if self.kind == "signature":
            digest = hashlib.sha256(f"{self.before}{key}{self.after}".encode()).digest()
            expected = "v1_" + base64.b64encode(digest).decode().rstrip("=")
        else:
            expected = traffic_key(key) if self.kind == "traffic" else key
        return compare_digest(expected.encode(), self.shown.encode(errors="replace"))


def key_of(keys: dict[str, Holder], caller: Caller) -> str | None:
    """A JWT is renewed while its sandbox lasts, so all of a tenant's share a key."""
    who = (stored_hash(caller), caller.tenant)
    return next((key for key, holder in keys.items() if (holder["sha256"], holder["tenant"]) == who), None)


def with_key(keys: dict[str, Holder], caller: Caller, sandbox_id: str) -> dict[str, Holder]:
    key = key_of(keys, caller) or f"{PREFIX}{secrets.token_hex(24)}_{sandbox_id}"
    holder = Holder(
        sha256=stored_hash(caller), tenant=caller.tenant, name=caller.name, expires_at=caller.expires_at
    )
    return {**keys, key: holder}


class Keys:
    def __init__(self, tokens: Tokens, roster: Roster, shelf: SavedStore, store: Store) -> None:
        self._tokens = tokens
        self._roster = roster
        self._shelf = shelf
        self._store = store

    def add(self, keys: dict[str, Holder], caller: Caller, sandbox_id: str) -> dict[str, Holder]:
        """Those whose tokens have lapsed make room."""
        if len(keys) >= MAX_KEYS and not key_of(keys, caller):
            keys = {key: holder for key, holder in keys.items() if self._holder(key, holder)}
            if len(keys) >= MAX_KEYS:
                problem = f"{MAX_KEYS} tokens are connected to the sandbox, the limit. Revoke one first."
                raise AtCapacity(problem, 30, "quota")
        return with_key(keys, caller, sandbox_id)

    def find(self, sandbox_id: str | None, proof: Credential) -> Caller | None:
        """With no id it tries every sandbox. Raises NotAllowed for a key whose token has lapsed."""
        for keys in self._all() if sandbox_id is None else [self.of(sandbox_id)]:
            for key in filter(proof.fits, keys):
                if not (holder := self._holder(key, keys[key])):
                    raise NotAllowed("The token that opened this sandbox has expired or was revoked.")
                return dataclasses.replace(holder, sandbox=key.rpartition("_")[2], by_key=True)
        return None

    def verify(self, key: str) -> Caller | None:
        return self.find(key.rpartition("_")[2], Credential("key", key))

    def of(self, sandbox_id: str) -> dict[str, Holder]:
        """Also after its end, so that a holder can be told the reason."""
        if sandbox := self._roster.running.get(sandbox_id):
            return sandbox.lease.keys
        if saved := self._shelf.paused(sandbox_id):
            return dict(saved.manifest.lease.get("keys", {}))
        return end.keys if (end := self._store.find_end(sandbox_id)) else {}

    def _all(self) -> Iterator[dict[str, Holder]]:
        yield from (sandbox.lease.keys for sandbox in self._roster.running.values())
        yield from (saved.manifest.lease.get("keys", {}) for saved in self._shelf)

    def _holder(self, key: str, holder: Holder) -> Caller | None:
        if holder["expires_at"] is not None and holder["expires_at"] <= time.time():
            return None
        if holder["sha256"]:
            return self._tokens.find_by_hash(holder["sha256"], key)
        return Caller(holder["tenant"], name=holder["name"], token=key)
