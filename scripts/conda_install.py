"""Installs a conda-forge package into a new directory, on a host whose own version of it is too old.

Usage: conda_install.py DIRECTORY SPEC. It needs py-rattler, and runs on Python 3.10.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def main(directory: str, spec: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        gateway = Gateway(cache_dir=Path(cache, "index"))
        records = await solve(["conda-forge"], [spec], gateway, virtual_packages=VirtualPackage.detect())
        await install(records, directory, cache_dir=Path(cache, "packages"), show_progress=False)


asyncio.run(main(*sys.argv[1:]))
