"""Finds sandboxes by their ids, for callers who may reach them."""

from collections import Counter
from collections.abc import Iterator

from vmpool.errors import SandboxGone
from vmpool.ids import without_secret
from vmpool.saved.lease import Holder
from vmpool.saved.store import SavedStore, paused_key
from vmpool.service.caller import Caller
from vmpool.service.sandboxes.sandbox import Paused, Sandbox
from vmpool.service.store import Store
from vmpool.text import printable


def no_such_sandbox(sandbox_id: str) -> SandboxGone:
    """Returns the error for an id that is unknown, or is another tenant's."""
    remedy = "Check the id, or create a new sandbox."
    return SandboxGone(
        f"There is no sandbox {printable(without_secret(sandbox_id), 40)}. {remedy}", "not_found"
    )


class SandboxTable:
    """Holds every sandbox of this host that has not ended. Only `SandboxManager` changes it."""

    def __init__(self, store: Store, saved: SavedStore) -> None:
        self.by_id: dict[str, Sandbox] = {}
        self.resident: dict[str, Sandbox] = {}
        """Those that have a machine. A host may have very many more that are paused."""
        self.evictable_bytes = Counter[str]()
        """By tenant, the size of the sandboxes that the daemon paused."""
        self._evictable: dict[str, int] = {}
        """The size of each of those, oldest first."""
        self._store = store
        self._saved = saved

    def __iter__(self) -> Iterator[Sandbox]:
        return iter(list(self.by_id.values()))

    def index(self, sandbox: Sandbox) -> None:
        """Takes note of a change to a sandbox's state or lease."""
        if sandbox.is_evictable and sandbox.id not in self._evictable:
            assert isinstance(sandbox.state, Paused)
            self._evictable[sandbox.id] = sandbox.state.saved.manifest.stored_bytes
            self.evictable_bytes[sandbox.lease.tenant] += self._evictable[sandbox.id]
        elif sandbox.id in self._evictable and not sandbox.is_evictable:
            self.evictable_bytes -= Counter({sandbox.lease.tenant: self._evictable.pop(sandbox.id)})

    def oldest_evictable(self, wanted_bytes: int, tenant: str | None) -> list[Sandbox]:
        """Returns the oldest sandboxes that the daemon paused and that add up to so much, or else none."""
        chosen = []
        for sandbox_id, stored_bytes in self._evictable.items():
            sandbox = self.by_id[sandbox_id]
            if tenant in (None, sandbox.lease.tenant) and not sandbox.lock.locked():
                chosen.append(sandbox)
                wanted_bytes -= stored_bytes
                if wanted_bytes <= 0:
                    return chosen
        return []

    def find(self, caller: Caller, sandbox_id: str) -> Sandbox:
        """Returns a sandbox in any state, or raises the reason why the caller cannot have it.

        Another tenant's sandbox gives the same error as an unknown id.
        """
        sandbox = self.by_id.get(sandbox_id)
        if sandbox and caller.may_reach(sandbox.lease):
            if not caller.admin:
                sandbox.lease.check_not_quarantined()
            return sandbox
        if caller.admin:
            # This raises for an unreadable manifest. Nobody knows whose that sandbox is.
            self._saved.get(paused_key(sandbox_id))
        tombstone = self._store.find_tombstone(sandbox_id)
        if tombstone and caller.may_reach(tombstone):
            raise tombstone.as_error()
        raise no_such_sandbox(sandbox_id)

    def made_by(self, caller: Caller, call: str) -> list[Sandbox]:
        """Returns the running sandboxes that an earlier try of a call made."""
        made = (sandbox for sandbox in self.resident.values() if sandbox.lease.call == call)
        return [sandbox for sandbox in made if caller.may_reach(sandbox.lease)]

    def keys_of(self, sandbox_id: str) -> dict[str, Holder]:
        """Returns a sandbox's keys, also after its end, so that a holder can be told the reason."""
        if sandbox := self.by_id.get(sandbox_id):
            return sandbox.lease.keys
        tombstone = self._store.find_tombstone(sandbox_id)
        return tombstone.keys if tombstone else {}
