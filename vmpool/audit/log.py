"""Queues the daemon's audit records, handles a log that cannot be written, and rotates its files."""

import asyncio
import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from vmpool import metrics
from vmpool.audit import chain
from vmpool.audit.shares import Shares
from vmpool.audit.writer import ROOM_BYTES, Writer
from vmpool.config import LiveConfig
from vmpool.errors import HostError
from vmpool.host.files import flush_directory
from vmpool.host.tasks import in_thread

log = logging.getLogger(__name__)

_MAX_PENDING = 10_000
_MAINTENANCE_S = 1
_LOG_ERROR_EVERY_S = 10
_DAY_S = 86_400
_CHAIN_BYTES = 128
"""About what a record's number, time and hash add to it."""


class AuditLog:
    """This is the audit log as the daemon uses it.

    Records wait in a bounded queue while the log cannot be written, and `problem` then says why.
    """

    def __init__(self, config: LiveConfig, state_dir: Path) -> None:
        self.enabled = config.now.audit.enabled
        self.problem: str | None = None
        self.shares = Shares(config)
        self._config = config
        self.directory = state_dir / "audit"
        self._writer: Writer | None = None
        self._pending: list[chain.Record] = []
        self._lost = 0
        self._flush_scheduled = False
        self._synced = 0
        self._signed_at = time.monotonic()
        self._error_logged_at = self._expired_at = -float("inf")

    @property
    def refuses(self) -> bool:
        """Says whether new work must be refused, because the log cannot be written."""
        return bool(self.problem) and self._config.now.audit.on_failure == "refuse"

    async def open(self) -> None:
        """Opens the log, if it is enabled. An OSError is kept in `problem`, and not raised."""
        if self.enabled:
            try:
                self._writer = await in_thread(lambda: Writer(self.directory))
                await in_thread(self._writer.keep_room)
            except OSError as error:
                self._failed(error)

    def add(self, kind: str, **fields: Any) -> None:
        """Queues a record, to be written on the event loop's next turn. Fields that are None are left out."""
        if not self.enabled:
            return
        self._charge(fields)
        if len(self._pending) < _MAX_PENDING:
            self._pending.append(_record(kind, fields))
        else:
            self._lost += 1
        if not (self._flush_scheduled or self.problem):
            self._flush_scheduled = True
            asyncio.get_running_loop().call_soon(self.flush)

    def add_before_work(self, kind: str, **fields: Any) -> None:
        """Writes a record at once.

        Raises HostError if that fails, and the operator wants no work to go unrecorded.
        """
        if not self.enabled:
            return
        if self.flush(_record(kind, fields)):
            self._charge(fields)
        elif self.refuses:
            raise HostError(f"No work is taken, since the audit log cannot be written: {self.problem}.")
        else:
            self.add(kind, **fields)

    def flush(self, *more: chain.Record) -> bool:
        """Writes the queued records and then `more`, and returns whether that worked."""
        self._flush_scheduled = False
        if self.problem and not more and not self._pending:
            self._pending.append(_record("gap", {"source": "audit log", "why": self.problem, "lost": 0}))
        lost = []
        if self._lost:
            lost.append(_record("gap", {"source": "audit log", "why": self.problem, "lost": self._lost}))
        try:
            self._writer = self._writer or Writer(self.directory)
            if self.problem and self._pending:
                # The oldest goes alone first, so that a log which stays full costs each call little.
                for count in (1, _MAX_PENDING):
                    self._writer.append(self._pending[:count])
                    del self._pending[:count]
            if records := [*self._pending, *lost, *more]:
                self._writer.append(records)
        except OSError as error:
            self._failed(error)
            return False
        if self.problem:
            log.warning("The audit log is written again")
        self._pending.clear()
        self._lost, self.problem = 0, None
        return True

    async def run_maintenance(self) -> None:
        """Syncs, signs, rotates and expires the log, until it is closed."""
        while self.enabled:
            await asyncio.sleep(min(_MAINTENANCE_S, self._config.now.audit.checkpoint_every_s))
            try:
                if self.flush() and self._writer:
                    await self._maintain(self._writer)
            except OSError as error:
                self._failed(error)

    async def checkpoint(self) -> None:
        """Signs what has been recorded so far, if the log can be written."""
        if self.enabled and self.flush() and self._writer and self._writer.unsigned:
            with suppress(OSError):
                await self._sign(self._writer)

    async def close(self) -> None:
        """Writes what is queued, signs it, and closes the log."""
        # A log of nothing but its header has nothing to vouch for.
        if self.enabled and self.flush() and self._writer and self._writer.unsigned and self._writer.seq > 1:
            with suppress(OSError):
                await self._sign(self._writer)
        if self._writer:
            self._writer.close()
        self.enabled = False

    def _charge(self, fields: dict[str, Any]) -> None:
        if tenant := fields.get("tenant"):
            self.shares.charge(tenant, fields.get("token"), _CHAIN_BYTES + len(ascii(fields)))

    async def _maintain(self, writer: Writer) -> None:
        settings, now = self._config.now.audit, time.monotonic()
        # Each day has files of its own, so that retention by age works on a quiet host too.
        status = os.fstat(writer.fd)
        is_full = writer.size > settings.file_mib * (1 << 20) or not status.st_nlink
        is_due = is_full or (writer.unsigned and time.time() // _DAY_S > writer.file_day)
        # On a full disk, only the present file has room of its own.
        if is_due and (not status.st_nlink or shutil.disk_usage(self.directory).free > ROOM_BYTES):
            await self._sign(writer, then_new_file=True)
        elif writer.unsigned and now - self._signed_at >= settings.checkpoint_every_s:
            await self._sign(writer)
        elif writer.seq != self._synced:
            self._synced = writer.seq
            await in_thread(lambda: os.fdatasync(writer.fd))
        if writer.needs_room:
            await in_thread(writer.keep_room)
        if is_full or now - self._expired_at > 3600:
            self._expired_at = now
            await self._expire(writer)

    async def _sign(self, writer: Writer, first: int | None = None, then_new_file: bool = False) -> None:
        def sync() -> None:
            os.fdatasync(own_fd)
            flush_directory(self.directory)

        line = writer.sign(first)
        self._signed_at = time.monotonic()
        self._synced = writer.seq
        own_fd = os.dup(writer.fd)
        try:
            if then_new_file:
                writer.start_file()
            # Only then may it be shown, or a power cut could look like a cut tail.
            await in_thread(sync)
        finally:
            os.close(own_fd)
        log.info("Audit checkpoint: %s", line.decode().strip())
        if path := self._config.now.audit.checkpoint_file:
            try:
                await in_thread(lambda: _append(path, line))
            except OSError as error:
                metrics.AUDIT_FAILURES.inc()
                log.error("Cannot write to audit.checkpoint_file: %s", error.strerror)

    async def _expire(self, writer: Writer) -> None:
        """Removes the files that are too old or past the size limit.

        A signed checkpoint says where the log now starts, before any file goes.
        """
        settings = self._config.now.audit
        files = await in_thread(lambda: [(path, path.stat()) for path in chain.files_in(self.directory)])
        total = sum(status.st_size for _, status in files)
        old = []
        for path, status in files[:-1]:
            if status.st_mtime > time.time() - settings.keep_days * _DAY_S:
                if total <= settings.max_mib * (1 << 20):
                    break
                log.warning("%s is removed before its time, for audit.max_mib", path)
            old.append(path)
            total -= status.st_size
        if old:
            await self._sign(writer, first=int(files[len(old)][0].stem))
            for path in old:
                await in_thread(path.unlink)

    def _failed(self, error: OSError) -> None:
        self.problem = error.strerror or str(error)
        metrics.AUDIT_FAILURES.inc()
        if time.monotonic() - self._error_logged_at > _LOG_ERROR_EVERY_S:
            self._error_logged_at = time.monotonic()
            consequence = "New work is refused" if self.refuses else "WORK GOES ON UNRECORDED"
            log.error("Cannot write the audit log in %s: %s. %s", self.directory, self.problem, consequence)


def _record(kind: str, fields: dict[str, Any]) -> chain.Record:
    return {"time": chain.timestamp(), "type": kind, **{k: v for k, v in fields.items() if v is not None}}


def _append(path: str, line: bytes) -> None:
    with open(path, "ab") as file:
        file.write(line)
