"""Packs a directory into a tar file, and unpacks one so that nothing can land outside its target.

Debian 12's Python has no extraction filters in `tarfile`.
"""

import os
import shutil
import tarfile
from pathlib import Path, PurePosixPath


def pack_tree(directory: Path, archive: Path) -> None:
    """Writes a directory's content to a tar file."""
    with tarfile.open(archive, "w") as tar:
        for child in sorted(directory.iterdir()):
            tar.add(child, child.name)


def unpack_tree(archive: Path, directory: Path) -> None:
    """Fills an empty directory. It drops owners, setuid bits and others' right to write.

    Raises ValueError for an entry that `pack_tree` would not have written from files, directories and links.
    """
    directories = {PurePosixPath()}
    seen: set[PurePosixPath] = set()
    with tarfile.open(archive) as tar:
        for member in tar:
            name = PurePosixPath(member.name)
            # A new name in a directory that was made here, so no link is ever followed.
            if name in seen or name.parent not in directories or name.name in ("", ".."):
                raise ValueError(f"{member.name} is out of place")
            seen.add(name)
            target = directory / name
            if member.isdir():
                target.mkdir(0o755)
                directories.add(name)
            elif member.issym():
                target.symlink_to(member.linkname)
            elif source := tar.extractfile(member):
                with target.open("xb") as file:
                    shutil.copyfileobj(source, file)
                target.chmod(member.mode & 0o755)
                # Python ignores byte code whose source has another time.
                os.utime(target, (member.mtime, member.mtime))
            else:
                raise ValueError(f"{member.name} is not a file, a directory or a link")
