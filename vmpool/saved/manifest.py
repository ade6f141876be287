"""Reads and writes the file that describes a save. docs/architecture.md gives the format."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from vmpool.errors import HostError
from vmpool.host.files import flush_directory
from vmpool.saved.artifacts import Damaged
from vmpool.saved.checksums import checksum_of_bytes
from vmpool.saved.lease import Lease
from vmpool.saved.origin import Origin

VERSION = 2
FILE = "manifest"


@dataclass(frozen=True)
class Manifest:
    """Describes a paused sandbox or a named snapshot."""

    name: str | None
    """None for a paused sandbox."""
    saved_at: float
    lease: Lease
    origin: Origin
    cpu: dict[str, str]
    checksums: dict[str, str]
    stored_bytes: int

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Manifest":
        """Reads what `dataclasses.asdict` gave. An unknown field may be a limit, so it is never dropped."""
        try:
            lease, origin = Lease.parse(fields["lease"]), Origin.parse(fields["origin"])
            return replace(cls(**fields), lease=lease, origin=origin)
        except TypeError:
            raise HostError("A saved sandbox was written by a newer vmpool. Upgrade this one.") from None

    def write(self, directory: Path) -> None:
        """Replaces the manifest in `directory`, whole or not at all. Blocks."""
        body = json.dumps(asdict(self), indent=1).encode() + b"\n"
        fresh = directory / f"{FILE}.new"
        with fresh.open("wb") as file:
            file.write(f"vmpool-saved {VERSION} {checksum_of_bytes(body)}\n".encode() + body)
            file.flush()
            os.fsync(file.fileno())
        fresh.rename(directory / FILE)
        flush_directory(directory)

    @classmethod
    def read(cls, directory: Path) -> "Manifest":
        """Loads the manifest in `directory`, and raises HostError if it is damaged or too new. Blocks."""
        path = directory / FILE
        try:
            head, _, body = path.read_bytes().partition(b"\n")
        except OSError as error:
            raise Damaged(path, f"it cannot be read ({error.strerror})") from None
        actual = checksum_of_bytes(body).encode()
        match head.split():
            case [b"vmpool-saved", version, *_] if version.isdigit() and int(version) > VERSION:
                raise HostError(f"{path} was written by a newer vmpool. Upgrade this one.")
            case [b"vmpool-saved", b"1" | b"2" as version, checksum] if checksum == actual:
                manifest = cls.parse(json.loads(body))
                if version == b"1" and not manifest.name:
                    # That version kept every paused sandbox, and does not say who paused it.
                    return replace(manifest, lease=replace(manifest.lease, paused_by_user=True))
                return manifest
        raise Damaged(path, "its checksum is wrong")
