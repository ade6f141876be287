"""Measures how much of the disk a tree of files takes."""

import os
import stat
from contextlib import suppress
from pathlib import Path

Inode = tuple[int, int]


def disk_usage(top: Path, counted: set[Inode] | None = None) -> int:
    """Returns the bytes allocated to a tree, as `du -x` counts them. It may change meanwhile.

    Files in `counted` are left out, and the tree's are added to it, so that a hard link counts only once.
    """
    counted = set() if counted is None else counted
    total, device, paths = 0, None, [str(top)]
    while paths:
        path = paths.pop()
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(path)
            device = status.st_dev if device is None else device
            if status.st_dev != device:
                continue
            if (status.st_dev, status.st_ino) not in counted:
                counted.add((status.st_dev, status.st_ino))
                total += status.st_blocks * 512
            if stat.S_ISDIR(status.st_mode):
                paths += (os.path.join(path, name) for name in os.listdir(path))
    return total
