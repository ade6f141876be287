"""Keeps the state that outlives the daemon in SQLite: tokens, leases, tombstones, baselines and nodes."""

import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vmpool.errors import HostError, SandboxGone, disk_full, host_error
from vmpool.saved.lease import Holder, Lease
from vmpool.text import printable

_KEPT_TOMBSTONES = 10_000
_KEPT_EVICTIONS = 100_000
"""They are kept apart, since their owners may come back much later."""

# Entry n takes the schema from version n to n + 1. Released entries never change.
_MIGRATIONS = [
    [
        """CREATE TABLE tokens (
            name TEXT PRIMARY KEY, sha256 TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, pools TEXT,
            admin INTEGER NOT NULL, may_list INTEGER NOT NULL, created_at REAL NOT NULL)""",
        "CREATE TABLE leases (id TEXT PRIMARY KEY, lease TEXT NOT NULL) WITHOUT ROWID",
    ],
    [
        "ALTER TABLE tokens ADD COLUMN expires_at REAL",
        "ALTER TABLE tokens ADD COLUMN sandbox TEXT",
        "ALTER TABLE tokens ADD COLUMN labels TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE tokens ADD COLUMN metrics_only INTEGER NOT NULL DEFAULT 0",
        # For a minted token: the hash of the stored token that made it, or else the empty text.
        "ALTER TABLE tokens ADD COLUMN parent TEXT",
        "CREATE INDEX minted ON tokens (tenant) WHERE parent IS NOT NULL",
        "CREATE TABLE ends (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, record TEXT NOT NULL)",
        "CREATE TABLE baselines (template TEXT PRIMARY KEY, sandboxes INTEGER NOT NULL)",
        "CREATE TABLE usual (template TEXT, kind TEXT, subject TEXT, PRIMARY KEY (template, kind, subject))",
    ],
    [
        # Two nodes may give tokens the same name, and `shared` says that NATS has the row.
        """CREATE TABLE by_hash (
            name TEXT NOT NULL, sha256 TEXT PRIMARY KEY, tenant TEXT NOT NULL, pools TEXT,
            admin INTEGER NOT NULL, may_list INTEGER NOT NULL, created_at REAL NOT NULL, expires_at REAL,
            sandbox TEXT, labels TEXT NOT NULL, metrics_only INTEGER NOT NULL, parent TEXT,
            shared INTEGER NOT NULL DEFAULT 0)""",
        "INSERT INTO by_hash SELECT *, 0 FROM tokens",
        "DROP TABLE tokens",
        "ALTER TABLE by_hash RENAME TO tokens",
        "CREATE INDEX named ON tokens (name)",
        "CREATE INDEX minted ON tokens (tenant) WHERE parent IS NOT NULL",
        "CREATE INDEX children ON tokens (parent) WHERE parent IS NOT NULL",
        "CREATE INDEX unshared ON tokens (shared) WHERE NOT shared",
        # Only a minted token's entry expires.
        "CREATE TABLE revoked (sha256 TEXT PRIMARY KEY, expires_at REAL, shared INTEGER NOT NULL DEFAULT 0)",
        """CREATE TRIGGER revoking AFTER INSERT ON revoked BEGIN
            DELETE FROM tokens WHERE sha256 = NEW.sha256 OR parent = NEW.sha256; END""",
        "CREATE TABLE node (tag TEXT NOT NULL)",
        "INSERT INTO node VALUES (lower(hex(randomblob(4))))",
        "CREATE TABLE members (tag TEXT PRIMARY KEY, report TEXT NOT NULL)",
    ],
    [
        "ALTER TABLE tokens ADD COLUMN only_open_pools INTEGER",
        # The pools that earlier tokens reach. The next daemon puts its own in place of the NULL.
        "CREATE TABLE pools_of_old_tokens (pool TEXT)",
        "INSERT INTO pools_of_old_tokens SELECT NULL FROM tokens WHERE pools IS NULL LIMIT 1",
        "ALTER TABLE ends ADD COLUMN evicted INTEGER NOT NULL DEFAULT 0",
        "CREATE INDEX by_kind ON ends (evicted, number)",
    ],
    ["ALTER TABLE tokens ADD COLUMN may_build INTEGER"],
]


@dataclass(frozen=True)
class Tombstone:
    """Lets a late caller learn why a sandbox ended. Its fields are keys in state.db."""

    id: str
    tenant: str
    pool: str
    labels: dict[str, str]
    reason: str
    detail: str
    keys: dict[str, Holder] = field(default_factory=dict)

    def as_error(self) -> SandboxGone:
        """Returns the error for a call to the sandbox."""
        loss = "Its variables and files are lost; create a new sandbox."
        return SandboxGone(f"Sandbox {self.id} is gone: {self.detail}. {loss}", self.reason)


class Store:
    """Opens state.db, and migrates it. Every failure is a HostError that says what to do."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "state.db"
        try:
            state_dir.mkdir(parents=True, exist_ok=True)
            os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
        except OSError as error:
            raise host_error(error, "open the state") from None
        with self._explained():
            self._db = sqlite3.connect(self._path, isolation_level=None)
            self._db.execute("PRAGMA journal_mode=WAL")
            self._migrate()
        self.tag: str = self.execute("SELECT tag FROM node")[0][0]
        """Tells this state directory from those of other nodes."""

    def keep_off_the_disk(self) -> None:
        """Makes writes return without waiting for the disk.

        The owner must then call `checkpoint` now and then.
        """
        self._db.execute("PRAGMA synchronous=NORMAL")
        self._db.execute("PRAGMA wal_autocheckpoint=0")

    def checkpoint(self) -> None:
        """Moves the write-ahead log into the database. Blocks, and may run on any thread."""
        with self._explained(), closing(sqlite3.connect(self._path)) as db:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        """Closes the database."""
        self._db.close()

    def execute(self, statement: str, *values: object) -> list[Any]:
        """Runs one statement, and returns its rows."""
        with self._explained():
            return self._db.execute(statement, values).fetchall()

    def save_lease(self, lease: Lease) -> None:
        """Stores the lease of a sandbox that has a machine."""
        self.execute("INSERT OR REPLACE INTO leases VALUES (?, ?)", lease.id, json.dumps(vars(lease)))

    def delete_lease(self, sandbox_id: str) -> None:
        """Forgets a lease."""
        self.execute("DELETE FROM leases WHERE id = ?", sandbox_id)

    def leases(self) -> list[Lease]:
        """Returns every stored lease."""
        return [Lease.parse(json.loads(text)) for (text,) in self.execute("SELECT lease FROM leases")]

    def save_tombstone(self, tombstone: Tombstone) -> None:
        """Stores why a sandbox ended."""
        row = (tombstone.id, json.dumps(vars(tombstone)), tombstone.reason == "storage")
        self.execute("REPLACE INTO ends VALUES (NULL, ?, ?, ?)", *row)

    def find_tombstone(self, sandbox_id: str) -> Tombstone | None:
        """Returns why a sandbox ended, if that is still known."""
        rows = self.execute("SELECT record FROM ends WHERE id = ?", printable(sandbox_id))
        return Tombstone(**json.loads(rows[0][0])) if rows else None

    def drop_old_tombstones(self) -> None:
        """Forgets all but the latest tombstones."""
        newest_to_go = "SELECT number FROM ends WHERE evicted = ?1 ORDER BY number DESC LIMIT 1 OFFSET ?2"
        for evicted, kept in ((False, _KEPT_TOMBSTONES), (True, _KEPT_EVICTIONS)):
            self.execute(f"DELETE FROM ends WHERE evicted = ?1 AND number <= ({newest_to_go})", evicted, kept)

    def _migrate(self) -> None:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > len(_MIGRATIONS):
                raise HostError(f"{self._path} was written by a newer vmpool. Upgrade this one.")
            for number, statements in enumerate(_MIGRATIONS[version:], version + 1):
                for statement in (*statements, f"PRAGMA user_version={number}"):
                    self._db.execute(statement)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            is_full = shutil.disk_usage(self._path.parent).free < 1 << 20
            if is_full or getattr(error, "sqlite_errorname", "") == "SQLITE_FULL":
                raise disk_full("Cannot write the state", f" ({self._path})") from None
            remedy = (
                "Restore it from a backup. If you move it away instead, all tokens and running sandboxes are "
                "lost, while paused sandboxes, snapshots and templates stay."
            )
            raise HostError(f"Cannot use {self._path}: {error}. {remedy}") from None
