"""Finds named snapshots, for callers who may reach them."""

from vmpool.errors import NotFound
from vmpool.saved.catalog import SnapshotCatalog
from vmpool.saved.store import Saved, snapshot_key
from vmpool.service.caller import Caller
from vmpool.text import printable


async def find_snapshot(catalog: SnapshotCatalog, caller: Caller, name: str) -> Saved:
    """Returns a snapshot, whose files may be on another node."""
    return _if_reachable(caller, await catalog.look_up(key_of_snapshot(caller, name)), name)


async def obtain_snapshot(catalog: SnapshotCatalog, caller: Caller, name: str) -> Saved:
    """Returns a snapshot with its files on this host."""
    await find_snapshot(catalog, caller, name)
    return _if_reachable(caller, await catalog.obtain(key_of_snapshot(caller, name)), name)


def key_of_snapshot(caller: Caller, name: str) -> str:
    """Returns the key of a caller's snapshot. An admin names another tenant's as TENANT/NAME."""
    if caller.admin:
        tenant, _, own_name = name.rpartition("/")
        return snapshot_key(tenant or caller.tenant, own_name)
    return snapshot_key(caller.tenant, name)


def _if_reachable(caller: Caller, saved: Saved | None, name: str) -> Saved:
    if not saved or not caller.may_reach(saved.manifest.lease):
        raise NotFound(f"There is no snapshot `{printable(name, 140)}`. List them to see the names.")
    return saved
