"""Runs the `vmpool` command of the last release, whose saves must come back in this one.

Usage: python release.py DIRECTORY ARGUMENT...
"""

import ctypes
import os
import sys

if __name__ == "__main__":
    sys.path[0] = sys.argv.pop(1)
    if not hasattr(os, "pidfd_open"):
        # That release needs these, and conda-forge's Python lacks them.
        os.pidfd_open = lambda pid: ctypes.CDLL(None).syscall(434, pid, 0)
        os.P_PIDFD = 3
        spawn = os.posix_spawn
        os.posix_spawn = lambda *arguments, setsid, **options: spawn(*arguments, setpgroup=0, **options)
    from vmpool.cli import main

    main()
