"""Lets runsc start the helper programs that a current release has beside it.

It starts them as `nobody`, who may not be able to follow their path: the state directory can be private.
So runsc runs in their directory, and is told to look in its working directory.
"""

import os
from pathlib import Path

from vmpool.runtimes.gvisor.release import GVISOR_HELPERS


def enter_directory(runsc: Path) -> dict[str, str]:
    """Moves a thread that has its own mount namespace to the helpers, and gives runsc's environment."""
    directory = runsc.with_name(GVISOR_HELPERS)
    if not directory.is_dir():
        return {}
    os.chdir(directory)
    return {"GVISOR_SIDECAR_BINARIES_DIR": "/proc/self/cwd"}
