"""The file that describes a saved machine. docs/architecture.md gives the format."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vmpool.errors import HostError
from vmpool.host.files import flush_directory
from vmpool.saved.checksums import checksum_of_bytes

VERSION = 1
FILE = "manifest"


class Damaged(HostError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} is damaged: {problem}. Restore it from a backup; nothing was removed.")


@dataclass(frozen=True)
class Manifest:
    name: str | None
    """None for a paused sandbox."""
    saved_at: float
    lease: dict[str, Any]
    origin: dict[str, Any]
    cpu: dict[str, str]
    checksums: dict[str, str]
    stored_bytes: int

    def write(self, directory: Path) -> None:
        """Blocks. It replaces an older one whole or not at all."""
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
        path = directory / FILE
        try:
            head, _, body = path.read_bytes().partition(b"\n")
        except OSError as error:
            raise Damaged(path, f"it cannot be read ({error.strerror})") from None
        match head.split():
            case [b"vmpool-saved", version, *_] if version.isdigit() and int(version) > VERSION:
                raise HostError(f"{path} was written by a newer vmpool. Upgrade this one.")
            case [b"vmpool-saved", b"1", checksum] if checksum == checksum_of_bytes(body).encode():
                return cls(**json.loads(body))
        raise Damaged(path, "its checksum is wrong")
