"""Checks a log against itself, and against checkpoints that were kept elsewhere."""

import hashlib
from pathlib import Path

from vmpool.audit import chain
from vmpool.audit.chain import Record
from vmpool.audit.checkpoints import KEY_FILE, Signer, is_signed
from vmpool.errors import BadRequest
from vmpool.text import decode_file


def read_checkpoints(path: Path) -> list[Record]:
    """Reads the checkpoints in a file that was kept elsewhere.

    It takes lines as the daemon logs them too, with anything before the record.
    """
    try:
        lines = decode_file(path.read_bytes()).splitlines()
    except UnicodeDecodeError:
        lines = []
    found = (chain.parse(f"{{{line.partition('{')[2].strip()}\n".encode()) for line in lines)
    if not (kept := [record for record in found if record and record["type"] == "checkpoint"]):
        raise BadRequest(f"{path} holds no checkpoint. Make one with `vmpool audit checkpoint`.")
    return kept


class Verification:
    """A verification reads a whole log, and holds what it found.

    The log is intact if `problems` is empty. `notes` are harmless findings.
    """

    def __init__(self, directory: Path, kept: list[Record]) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.records = self.checkpoints = self.last = self.signed_through = 0
        self._head = chain.FIRST_HASH
        self._missing: list[range] = []
        self._first = 1
        self._unparsed: list[tuple[str, bytes]] = []
        self._key: str | None = None
        if kept:
            self._key = str(kept[0].get("key"))
        elif (directory / KEY_FILE).exists():
            self._key = Signer(directory).public
        self._kept = {
            record["through"]: record["head"]
            for record in kept
            if self._check_signature(record, "A kept one")
        }
        if not self._key:
            self.problems.append(f"There is no {KEY_FILE} to check signatures with. Give a kept checkpoint.")
        for path, number, line in chain.lines_in(directory):
            self._check(f"{path.name}, line {number}", line)
        self._conclude()

    def _check_signature(self, checkpoint: Record, what: str) -> bool:
        if not (is_valid := is_signed(checkpoint, self._key or "")) and self._key:
            self.problems.append(f"{what} is a checkpoint without the log's signature.")
        return is_valid

    def _check(self, location: str, line: bytes) -> None:
        if not (record := chain.parse(line)):
            self._unparsed.append((location, line))
            return
        self._explain_unparsed(record)
        self.records += 1
        seq = record["seq"]
        if seq <= self.last:
            fault = "out of order" if self._take_missing(seq) else "repeated"
            self.problems.append(f"Record {seq} is {fault} ({location}).")
            return
        previous = self._head
        if seq > self.last + 1:
            self._missing.append(range(self.last + 1, seq))
            previous = str(record.get("previous", ""))
        if previous and not chain.follows(previous, line):
            self.problems.append(f"Record {seq} was edited, or else the one before it was ({location}).")
        if record["type"] == "file" and record.get("version") != chain.VERSION:
            self.problems.append(f"This vmpool cannot check the format of {location}. Upgrade it.")
        if self._kept.get(seq, record["hash"]) != record["hash"]:
            self.problems.append(
                f"Record {seq} differs from a kept checkpoint: the log was rewritten up to there."
            )
        if record["type"] == "checkpoint" and self._check_signature(record, f"Record {seq}"):
            self.checkpoints += 1
            self._first, self.signed_through = max(self._first, record["first"]), seq
            if previous and (record["through"], record["head"]) != (seq - 1, previous):
                self.problems.append(f"The log was rewritten before the checkpoint at record {seq}.")
        self.last, self._head = seq, record["hash"]

    def _explain_unparsed(self, following: Record | None) -> None:
        for location, line in self._unparsed:
            digest = hashlib.sha256(line.removesuffix(b"#\n")).hexdigest()
            is_admitted = following and following["type"] == "torn" and following.get("sha256") == digest
            if is_admitted or not (following or line.endswith(b"\n")):
                self.notes.append(f"A line was torn by a crash ({location}).")
            else:
                self.problems.append(f"A line is not a record ({location}).")
        self._unparsed.clear()

    def _take_missing(self, seq: int) -> bool:
        """Takes a record off the list of missing ones, and returns whether it was on it."""
        for index, span in enumerate(self._missing):
            if seq in span:
                self._missing[index : index + 1] = [range(span.start, seq), range(seq + 1, span.stop)]
                return True
        return False

    def _conclude(self) -> None:
        self._explain_unparsed(None)
        if self._first > 1:
            self.notes.append(f"The records before {self._first} have expired.")
        for span in self._missing:
            removed = range(max(span.start, self._first), span.stop)
            if len(removed) == 1:
                self.problems.append(f"Record {removed[0]} was removed.")
            elif removed:
                self.problems.append(f"Records {removed[0]} to {removed[-1]} were removed.")
        if (through := max(self._kept, default=0)) > self.last:
            self.problems.append(
                f"The end was cut: a kept checkpoint has record {through}, and the last is {self.last}."
            )
        if not self.records:
            self.problems.append("There are no records.")
        elif self.signed_through < self.last:
            self.notes.append(f"The last {self.last - self.signed_through} records are not signed yet.")
