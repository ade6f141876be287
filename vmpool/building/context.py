"""Packs the files on the host that a build may copy."""

import hashlib
import io
import tarfile
from pathlib import Path

from guest_agent.build_tools import NAMED_FILE, pack
from vmpool.building.steps import Copy
from vmpool.client.ignore_file import IgnoreFile


class Context:
    """A build context is a directory, less what its ignore file leaves out."""

    def __init__(self, directory: Path, ignore_file: IgnoreFile) -> None:
        self._directory = directory
        self._ignore_file = ignore_file

    def pack(self, step: Copy, target: Path) -> str:
        """Writes a tar file of what a step copies.

        Returns a digest of all that matters to a build, which leaves times out.
        """
        with target.open("wb") as file:
            pack(str(self._directory), step.patterns, file, self._ignore_file.ignores)
        with tarfile.open(target, "a") as archive:
            for name, text in step.documents.items():
                info = tarfile.TarInfo(name)
                info.size, info.pax_headers = len(text.encode()), NAMED_FILE
                archive.addfile(info, io.BytesIO(text.encode()))
        digest = hashlib.sha256()
        with tarfile.open(target) as archive:
            for member in archive:
                digest.update(
                    ascii((member.name, member.type, member.mode, member.linkname, member.size)).encode()
                )
                if member.isfile() and (content := archive.extractfile(member)):
                    while block := content.read(1 << 20):
                        digest.update(block)
        return digest.hexdigest()
