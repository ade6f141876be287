"""Holds a sidecar in a cgroup, since it parses what guests send and could be made to grow."""

import hashlib
import logging
import os
from functools import partial
from pathlib import Path

from vmpool import paths
from vmpool.host import cgroups
from vmpool.host.capacity import measure_capacity
from vmpool.host.tasks import Tasks, in_thread, logging_failure

log = logging.getLogger(__name__)

_LEAST_MIB = 512
_CPUS, _TASKS = 2, 128


class SidecarLimits:
    """Owns one sidecar's group. It is named for the state directory, so a crashed daemon's is used again."""

    def __init__(self, name: str) -> None:
        owner = hashlib.sha256(os.fsencode(os.path.realpath(paths.state_dir()))).hexdigest()[:12]
        self._name = f"vmpool_{name}-{owner}"
        self._moves = Tasks()

    def apply_to(self, pid: int) -> None:
        """Moves a process into the group in the background, since Linux may take milliseconds for that."""
        if cgroups.available():
            self._moves.start(in_thread(partial(self._move, pid)))

    async def remove(self) -> None:
        """Removes the group, once its process has ended."""
        await self._moves.wait()
        if cgroups.available():
            with logging_failure():
                await in_thread(cgroups.Cgroup.named(self._name).remove)

    def _move(self, pid: int) -> None:
        group = cgroups.Cgroup.named(self._name)
        try:
            memory_mib = max(_LEAST_MIB, measure_capacity(Path(paths.state_dir())).memory_mib // 8)
            group.create(cgroups.Limits(memory_mib, _CPUS, _TASKS))
            for directory in dict.fromkeys(group.directories):
                Path(directory, "cgroup.procs").write_text(str(pid))
        except ProcessLookupError:
            pass
        except OSError as error:
            log.warning("Cannot limit %s: %s", self._name, error)
