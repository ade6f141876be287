"""Packs the files on the host that a build may copy."""

import hashlib
import io
import posixpath
import tarfile
from pathlib import Path

import pathspec

from guest_agent.build_tools import NAMED_FILE, pack
from vmpool.building.containerfile import read_text
from vmpool.building.stages import Copy


class Context:
    """A build context is a directory, less what its .containerignore or .dockerignore leaves out."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        files = (directory / name for name in (".containerignore", ".dockerignore"))
        lines = next((read_text(file).splitlines() for file in files if file.is_file()), [])
        self._ignored = pathspec.GitIgnoreSpec.from_lines(
            _anchored(line.strip()) for line in lines if line.strip() and not line.startswith("#")
        )

    def pack(self, step: Copy, target: Path) -> str:
        """Writes a tar file of what a step copies.

        Returns a digest of all that matters to a build, which leaves times out.
        """
        with target.open("wb") as file:
            pack(str(self._directory), step.patterns, file, self._ignored.match_file)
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


def _anchored(line: str) -> str:
    """Turns a line of an ignore file into git's syntax.

    Unlike git's, these patterns always start at the top.
    """
    pattern = "/" + posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
    return f"!{pattern}" if line.startswith("!") else pattern
