"""Runs plain runsc."""

import fcntl
import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

from vmpool.bench.bare.guest import BareGuest, on_own_thread, relay_command
from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.host import namespaces, process
from vmpool.host.files import remove_if_present
from vmpool.runtimes.gvisor import bundle, helpers
from vmpool.runtimes.gvisor.release import find_runsc
from vmpool.runtimes.interface import MachineSpec


class BareGvisor:
    """Implements `BareRuntime` with runsc's commands."""

    restore_name = "plain `runsc restore`"

    def __init__(self, config: Config, spec: MachineSpec, home: Path) -> None:
        self._runsc = find_runsc(config)
        self._flags = bundle.flags_for(self._runsc)
        self._spec = spec
        self._home = home
        self._programs: dict[Path, list[str]] = {}

    def restore(self, snapshot: Path) -> BareGuest:
        return self._start(self._programs.get(snapshot), "restore", f"--image-path={snapshot}")

    def save(self, guest: BareGuest, snapshot: Path, resume: bool) -> None:
        guest.quiesce()
        options = ["--compression=none", f"--image-path={snapshot}"]
        if resume:
            options.append("--leave-running")
        if self.command(guest, "checkpoint", *options, guest.id):
            raise HostError("The baseline's `runsc checkpoint` failed.")

    def snapshot_relay(self, snapshot: Path) -> None:
        self._programs[snapshot] = relay_command("stdio")
        with self._start(self._programs[snapshot], "run") as guest:
            guest.ping()
            self.command(guest, "checkpoint", "--compression=none", f"--image-path={snapshot}", guest.id)

    def command(self, guest: BareGuest, *arguments: str) -> int:
        """Runs a runsc command on a guest's root, and returns its exit status."""
        return subprocess.run(self._argv(guest, *arguments), stdin=subprocess.DEVNULL).returncode

    def _argv(self, guest: BareGuest, *arguments: str) -> list[str]:
        flags = (f"--root={guest.directory}/runsc", *self._flags, *bundle.overlay_flags(guest.directory))
        return [str(self._runsc), *flags, *arguments]

    def _start(self, program: list[str] | None, *arguments: str) -> BareGuest:
        with ExitStack() as unless_started:
            guest = unless_started.enter_context(BareGuest(self._home, bundle.starting_limits(self._spec)))
            for stray in bundle.strays(guest.id):
                guest.callback(remove_if_present, stray)
            directory = guest.directory
            description = bundle.describe(self._spec, guest.cgroup, directory)
            description["process"]["args"] = program or description["process"]["args"]
            (directory / "config.json").write_text(json.dumps(description))
            bundle.make_directories(directory)
            for name in ("in", "out"):
                os.mkfifo(directory / name)
            guest.write_fd = guest.open(directory / "in", os.O_RDWR)
            guest.read_fd = guest.open(directory / "out", os.O_RDONLY | os.O_NONBLOCK)
            for fd in (guest.read_fd, guest.write_fd):
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, 1 << 20)
            stdio = [guest.open(directory / "in", os.O_RDWR), guest.open(directory / "out", os.O_WRONLY), 2]
            argv = self._argv(guest, *arguments, "--detach", f"--bundle={directory}", guest.id)

            def spawn() -> process.Child:
                namespaces.enter_private_mounts()
                namespaces.mount_tmpfs(directory / bundle.OVERLAY, self._spec.disk_mib)
                env = helpers.enter_directory(self._runsc)
                return process.spawn(argv, stdio, guest.cgroup.procs_files, env)

            if on_own_thread(spawn).wait():
                raise HostError(f"The baseline's `runsc {arguments[0]}` failed.")
            guest.cgroup.limit_memory(bundle.running_memory_mib(self._spec))
            unless_started.pop_all()
        return guest
