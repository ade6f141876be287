"""Appends to the chain. A write is whole or undone, so only a crash can tear a line."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from vmpool.audit import chain
from vmpool.audit.chain import Record
from vmpool.audit.checkpoints import Signer, is_signed
from vmpool.errors import HostError
from vmpool.host.files import reserve_blocks

ROOM_BYTES = 8 << 20
"""What the log keeps for itself on the disk, for some ten thousand calls after that has filled."""


class Writer:
    """A writer appends to the log's newest file.

    Its methods raise OSError. None waits for the disk, except in opening.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir(0o700, exist_ok=True)
        self.directory = directory
        self.seq, self.head, self.size = 0, chain.FIRST_HASH, 0
        self.unsigned = 0
        self.fd = -1
        self.file_day = time.time() // 86_400
        self._signer = Signer(directory)
        self._is_torn = False
        self._room_until = 0
        files = chain.files_in(directory)
        last = next((found for path in reversed(files) for found, _ in chain.last_records(path)), None)
        if last:
            self.seq, self.head = last["seq"], last["hash"]
            if last["type"] != "checkpoint":
                self.unsigned = 1
        # Not the oldest file's number, or the log would vouch for the removal of its own start.
        signed = _last_checkpoint(files)
        self.first: int = signed["first"] if signed and is_signed(signed, self._signer.public) else 1
        try:
            if files:
                self._reopen(files[-1])
            else:
                self.start_file()
        except BaseException:
            self.close()
            raise

    def append(self, records: list[Record], lead: bytes = b"") -> list[bytes]:
        """Appends records after the bytes `lead`, all or none, and returns their lines."""
        seq, head, lines = self.seq, self.head, []
        for record in records:
            seq += 1
            line, head = chain.link(head, {"seq": seq, **record})
            lines.append(line)
        data = lead + b"".join(lines)
        if self._is_torn:
            os.ftruncate(self.fd, self.size)
        self._is_torn = True
        try:
            written = 0
            while written < len(data):
                written += os.write(self.fd, data[written:])
        except OSError:
            with suppress(OSError):
                os.ftruncate(self.fd, self.size)
            self._room_until = 0
            raise
        self._is_torn = False
        self.seq, self.head, self.size = seq, head, self.size + len(data)
        self.unsigned += len(records)
        return lines

    def sign(self, first: int | None = None) -> bytes:
        """Appends a checkpoint, and returns its line. `first` moves the log's start forward."""
        (line,) = self.append([self._signer.checkpoint(self.seq, self.head, first or self.first)])
        self.first, self.unsigned = first or self.first, 0
        return line

    @property
    def needs_room(self) -> bool:
        return self._room_until - self.size < 0.9 * ROOM_BYTES

    def keep_room(self) -> None:
        """Reserves blocks past the file's end, where the file system can and has some. Blocks."""
        size = self.size
        if reserve_blocks(self.fd, size, ROOM_BYTES):
            self._room_until = size + ROOM_BYTES

    def start_file(self) -> None:
        """Switches to a new file. If that fails, the current one stays in use."""
        old_fd, old_size = self.fd, self.size
        self.directory.mkdir(0o700, exist_ok=True)
        self.fd, self.size = _open(chain.file_for(self.directory, self.seq + 1)), 0
        try:
            self.append([self._header()])
        except OSError:
            os.close(self.fd)
            chain.file_for(self.directory, self.seq + 1).unlink()
            self.fd, self.size = old_fd, old_size
            self._is_torn = False
            raise
        self.file_day = time.time() // 86_400
        self._room_until = 0
        if old_fd >= 0:
            # This gives its reserved blocks back.
            with suppress(OSError):
                os.ftruncate(old_fd, old_size)
            os.close(old_fd)

    def close(self) -> None:
        """Closes the file. Closing twice is harmless."""
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = -1

    def _header(self) -> Record:
        return {"time": chain.timestamp(), "type": "file", "version": chain.VERSION, "previous": self.head}

    def _reopen(self, path: Path) -> None:
        """Continues an existing file, and records a last line that a crash has torn."""
        with path.open("rb") as file:
            header = chain.parse(file.readline())
            file.seek(max(0, path.stat().st_size - (16 << 20)))
            torn = file.read().rpartition(b"\n")[2]
        if header and header.get("version", 0) > chain.VERSION:
            raise HostError(f"{path} was written by a newer vmpool. Upgrade this one.")
        self.fd, self.size = _open(path), path.stat().st_size
        self.file_day = path.stat().st_mtime // 86_400
        if torn:
            digest = hashlib.sha256(torn).hexdigest()
            # The byte keeps a record that lacks only its line break from passing as one.
            records = [{"time": chain.timestamp(), "type": "torn", "bytes": len(torn), "sha256": digest}]
            self.append(records, lead=b"#\n")
        if not header:
            self.append([self._header()])


def _open(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def _last_checkpoint(files: list[Path]) -> Record | None:
    records = (record for path in reversed(files) for record, _ in chain.last_records(path))
    return next((record for record in records if record["type"] == "checkpoint"), None)
