"""Manages keys: credentials for one sandbox, each of which lasts as long as the token that it was given to.

A lease keeps them whole, since a signature made with one can only be checked that way.
"""

import base64
import dataclasses
import hashlib
import secrets
import time
from collections.abc import Callable
from hmac import compare_digest
from typing import Literal, NamedTuple

from vmpool.errors import AtCapacity, NotAllowed
from vmpool.host.token_bucket import TokenBucket
from vmpool.limits import MAX_KEYS
from vmpool.saved.lease import Holder
from vmpool.service.auth.tokens import Tokens, stored_hash
from vmpool.service.caller import Caller
from vmpool.service.sandboxes.table import SandboxTable

PREFIX = "vmk_"
_KEYS_PER_S = 10_000
"""About a fiftieth of a core."""


def traffic_key(key: str) -> str:
    """Derives the key that opens a sandbox's ports, and does not lead back to the full key."""
    return "vmt_" + hashlib.sha256(f"traffic:{key}".encode()).hexdigest()[:48]


def signature(text: str) -> str:
    """Signs a text that holds a key, as E2B's SDKs do."""
    return _spelt(hashlib.sha256(text.encode()).digest())


def _spelt(digest: bytes) -> str:
    return "v1_" + base64.b64encode(digest).decode().rstrip("=")


class Credential(NamedTuple):
    """Holds what somebody showed of a key."""

    kind: Literal["key", "traffic", "signature"]
    shown: str
    before: str = ""
    after: str = ""
    """A signature covers these two, with the key between them."""

    def matcher(self) -> Callable[[str], bool]:
        """Returns a test, in constant time, of whether it was made from a key."""
        begun, shown = hashlib.sha256(self.before.encode()), self.shown.encode(errors="replace")

        def matches(key: str) -> bool:
            if self.kind == "signature":
                (digest := begun.copy()).update(f"{key}{self.after}".encode())
                expected = _spelt(digest.digest())
            else:
                expected = traffic_key(key) if self.kind == "traffic" else key
            return compare_digest(expected.encode(), shown)

        return matches


def key_of(keys: dict[str, Holder], caller: Caller) -> str | None:
    """Returns a caller's key. A JWT is renewed while its sandbox lasts, so all of a tenant's share one."""
    who = (stored_hash(caller), caller.tenant)
    return next((key for key, holder in keys.items() if (holder["sha256"], holder["tenant"]) == who), None)


def with_key(keys: dict[str, Holder], caller: Caller, sandbox_id: str) -> dict[str, Holder]:
    """Returns the keys with one for the caller, which is the caller's earlier one if there is any."""
    key = key_of(keys, caller) or f"{PREFIX}{secrets.token_hex(24)}_{sandbox_id}"
    return {**keys, key: as_holder(caller)}


def as_holder(caller: Caller) -> Holder:
    """Describes a caller, for something that is to last as long as their token."""
    return Holder(
        sha256=stored_hash(caller), tenant=caller.tenant, name=caller.name, expires_at=caller.expires_at
    )


class SandboxKeys:
    """Finds the holders of keys."""

    def __init__(self, tokens: Tokens, sandboxes: SandboxTable) -> None:
        self._tokens = tokens
        self._sandboxes = sandboxes
        self._wasted_keys = TokenBucket(_KEYS_PER_S, _KEYS_PER_S)

    def add(self, keys: dict[str, Holder], caller: Caller, sandbox_id: str) -> dict[str, Holder]:
        """Does as `with_key` does, within the limit. Keys whose tokens have lapsed make room."""
        if len(keys) >= MAX_KEYS and not key_of(keys, caller):
            keys = {key: holder for key, holder in keys.items() if self.holder_of(key, holder)}
            if len(keys) >= MAX_KEYS:
                problem = f"{MAX_KEYS} tokens are connected to the sandbox, the limit. Revoke one first."
                raise AtCapacity(problem, 30, "quota")
        return with_key(keys, caller, sandbox_id)

    def find(self, sandbox_id: str | None, credential: Credential) -> Caller | None:
        """Returns a credential's holder. With no id it tries every sandbox.

        It raises NotAllowed for a key whose token has lapsed.
        """
        if sandbox_id is not None:
            return self._find_among([self._sandboxes.keys_of(sandbox_id)], credential)
        # Anybody can ask for this search, so the time that it spends in vain is bounded.
        if not self._wasted_keys.take(0):
            raise AtCapacity("Too many signatures were wrong just now. Try again shortly.", 1, "rate")
        candidates = [box.lease.keys for box in self._sandboxes.by_id.values() if box.lease.keys]
        if not (caller := self._find_among(candidates, credential)):
            self._wasted_keys.take(sum(map(len, candidates)) + len(self._sandboxes.by_id) // 16)
        return caller

    def _find_among(self, candidates: list[dict[str, Holder]], credential: Credential) -> Caller | None:
        matches = credential.matcher()
        for keys in candidates:
            for key in filter(matches, keys):
                if not (holder := self.holder_of(key, keys[key])):
                    raise NotAllowed("The token that opened this sandbox has expired or was revoked.")
                sandbox = key.rpartition("_")[2]
                return dataclasses.replace(
                    holder, sandbox=sandbox, by_key=True, has_a_scoped_token=holder.is_scoped
                )
        return None

    def verify(self, key: str) -> Caller | None:
        """Returns a key's holder, as `find` does."""
        return self.find(key.rpartition("_")[2], Credential("key", key))

    def holder_of(self, key: str, holder: Holder) -> Caller | None:
        """Returns the rights of whoever was given a key, or None if their token has lapsed."""
        if holder["expires_at"] is not None and holder["expires_at"] <= time.time():
            return None
        if holder["sha256"]:
            return self._tokens.find_by_hash(holder["sha256"], key)
        return Caller(holder["tenant"], name=holder["name"], token=key)
