"""Owns a machine's share of the host: a directory, a cgroup and the processes in it.

The record in the directory is written before anything else exists, and names all there is to remove. So one
routine serves a failed start, a normal end and the sweep after a crash.
"""

import asyncio
import json
import logging
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vmpool import deadlines
from vmpool.errors import HostError, disk_full
from vmpool.host import cgroups, process
from vmpool.host.cgroups import Cgroup, Limits
from vmpool.host.files import remove_if_present
from vmpool.host.tasks import in_thread
from vmpool.host.ungrouped import Ungrouped
from vmpool.runtimes.console import Console, open_fifo
from vmpool.runtimes.exit_statuses import EXIT_MEANINGS

log = logging.getLogger(__name__)

RECORD_VERSION = 1
CHECK_THE_HOST = "Run `vmpool doctor` to check the host."
_RECORD = "machine.json"
_CONSOLE = "console"
_LOOK_EVERY_S = 0.5 * deadlines.SCALE
_DISK_FULL = "no space left on device"


@dataclass
class Launch:
    """Holds what a program will start with, for a runtime to change on the thread that starts it."""

    stdin: int
    stdout: int
    opened: ExitStack
    """Is closed once the program has started."""
    env: dict[str, str] = field(default_factory=dict)


Prepare = Callable[[Launch], None]


def cgroup_of(directory: Path) -> Cgroup:
    """Returns the cgroup of the machine that has this directory."""
    return Cgroup.named(f"vmpool-{directory.name}")


class Machine:
    """Creates, runs programs in and removes one machine's directory and cgroup."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.id = directory.name
        self.record: dict[str, Any] = {}
        self.exited: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        """Resolves when the process that is the guest has ended."""
        self.yielding = False
        """Set before `create`, this makes its processes give way to all others until `stop_yielding`."""
        self.details: dict[str, Any] = {}
        """Set before `create`, these go into the record."""
        self.observed = False
        """Set before `create`, this lets a runtime connect `events` as it starts."""
        self.events: socket.socket | None = None
        """On which the guest's kernel tells what its programs do. The daemon never parses it."""
        self.listeners: dict[str, int] = {}
        """Sockets that a runtime opens before the guest runs, until `Runtime.open_egress` passes them on."""
        self.in_service = False
        self.suspended = False
        self._children: list[asyncio.Future[int | None]] = []
        self._console: Console | None = None

    @classmethod
    def new(cls, parent: Path) -> "Machine":
        """Returns a machine with a new id under `parent`. Nothing exists until `create`."""
        # runsc confuses ids when one is a prefix of another, so they all have one length.
        return cls(parent / os.urandom(8).hex())

    @classmethod
    def found(cls, directory: Path) -> "Machine":
        """Reads what an earlier daemon left. `exited` is done unless the guest still runs."""
        machine = cls(directory)
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            machine.record = json.loads((directory / _RECORD).read_text())
        if machine.record.get("version", RECORD_VERSION) > RECORD_VERSION:
            raise HostError(f"{directory} belongs to a newer vmpool. Upgrade, or stop it with that version.")
        pid = machine.record.get("pid")
        same_boot = machine.record.get("boot_id") == process.boot_id()
        if pid and same_boot and process.start_time(pid) == machine.record["start_time"]:
            machine._follow(process.watch_exit(pid))
            machine._signal(signal.SIGCONT)
            machine._console = Console(directory / _CONSOLE)
        else:
            machine.exited.set_result(None)
        return machine

    @property
    def state_dir(self) -> Path:
        return self.directory.parents[1]

    @property
    def console(self) -> Console:
        """Gives what its processes have printed. It exists once one of them has started."""
        assert self._console
        return self._console

    @property
    def cgroup(self) -> Cgroup | Ungrouped:
        return Cgroup(self.record["cgroups"]) if self.record["cgroups"] else Ungrouped(self.record["mark"])

    def usage(self) -> tuple[int, float]:
        """Returns its bytes of memory, and its seconds of CPU so far. It blocks."""
        with suppress(OSError):
            return self.cgroup.memory_bytes(), sum(map(process.cpu_s, self.cgroup.members()))
        return 0, 0

    def create(self, runtime: str, limits: Limits, strays: Sequence[str] = (), **details: Any) -> None:
        """Makes the directory, the record and the cgroup. It blocks.

        `strays` are files that the runtime may leave outside the directory.
        A runtime that gives a `mark`, an argument of each of its processes, can do without a cgroup.
        """
        grouped = cgroups.available() or "mark" not in details
        self.directory.mkdir(0o700)
        self.record = {
            "version": RECORD_VERSION,
            "runtime": runtime,
            "boot_id": process.boot_id(),
            "cgroups": cgroup_of(self.directory).directories if grouped else [],
            "strays": list(strays),
            **self.details,
            **details,
        }
        self._write_record()
        os.mkfifo(self.directory / _CONSOLE, 0o600)
        self.cgroup.create(limits)
        if self.yielding:
            self.cgroup.yield_cpu(True)

    def stop_yielding(self) -> None:
        """Gives its processes their normal share of the CPU."""
        if self.yielding and self.record:
            self.cgroup.yield_cpu(False)

    @property
    def spins(self) -> bool:
        """Tells whether it uses CPU with nothing to do, so that it should be suspended then."""
        return bool(self.record.get("spins"))

    def suspend(self) -> None:
        """Stops the guest's process.

        Until `unsuspend`, neither the guest nor its runtime's commands get an answer.
        """
        self.suspended = True
        self._signal(signal.SIGSTOP)

    def unsuspend(self) -> None:
        """Lets a suspended machine run again."""
        if self.suspended:
            self.suspended = False
            self._signal(signal.SIGCONT)

    async def spawn(
        self, argv: Sequence[str | Path], prepare: Prepare | None = None
    ) -> tuple[int, asyncio.Future[int | None]]:
        """Starts a program in the cgroup, from a thread on which `prepare` may enter namespaces.

        Unless `prepare` says otherwise, its output goes to the console: a FIFO, so that
        whatever a guest makes the runtime print can fill neither the disk nor the daemon.
        """
        started = []

        def start() -> None:
            with ExitStack() as opened:
                nothing = opened.enter_context(open(os.devnull, "rb")).fileno()
                console = open_fifo(self.directory / _CONSOLE)
                opened.callback(os.close, console)
                launch = Launch(nothing, console, opened)
                if prepare:
                    prepare(launch)
                stdio = (launch.stdin, launch.stdout, console)
                started.append(process.spawn(argv, stdio, self.cgroup.procs_files, launch.env))

        self._console = self._console or Console(self.directory / _CONSOLE)
        try:
            await in_thread(start)
        finally:
            self._children += map(process.watch_child, started)
        self._children[:-1] = [child for child in self._children[:-1] if not child.done()]
        return started[0].pid, self._children[-1]

    async def run(
        self,
        argv: Sequence[str | Path],
        prepare: Prepare | None = None,
        patiently: bool = False,
    ) -> None:
        """Starts a program as `spawn` does, and waits for success. `patiently` uses `wait_while_busy`."""
        _, exited = await self.spawn(argv, prepare)
        if patiently:
            await self.wait_while_busy(exited)
        else:
            await asyncio.wait([exited], timeout=deadlines.RUNTIME_CALL_S)
        program = Path(argv[0]).name
        if not exited.done():
            raise self.failure(f"{program} did not finish")
        if exited.result():
            raise self.failure(f"{program} {process.describe_exit(exited.result())}")

    async def wait_while_busy(self, work: asyncio.Future[Any]) -> None:
        """Waits for a save or a load until it is done, or until the machine has been mostly idle for long.

        No fixed deadline fits: the time depends on the guest's files and mappings, and on the host's load.
        Nor can either runtime abort a save, so giving up on one that is merely slow would lose the sandbox.
        """
        give_up = time.monotonic() + deadlines.LONGEST_SAVE_S
        idle_s = 0.0
        while idle_s < deadlines.RUNTIME_CALL_S and time.monotonic() < give_up:
            await asyncio.wait([work], timeout=_LOOK_EVERY_S)
            if work.done():
                return
            if await in_thread(lambda: any(map(process.is_busy, self.cgroup.members()))):
                idle_s = max(0, idle_s - _LOOK_EVERY_S)
            else:
                idle_s += _LOOK_EVERY_S

    async def set_guest_process(self, pid: int, exited: asyncio.Future[int | None] | None = None) -> None:
        """Records which process is the guest, and resolves `exited` when it ends."""
        self._follow(exited or process.watch_exit(pid))

        def record() -> None:
            self.record |= {"pid": pid, "start_time": process.start_time(pid) or -1}
            self._write_record()

        await in_thread(record)

    def describe_crash(self) -> str:
        """Says how the guest's process ended and what it printed last, and logs all that was kept."""
        status = self.exited.result()
        text = f"its machine {process.describe_exit(status)}"
        if meaning := EXIT_MEANINGS.get((self.record["runtime"], status)):
            text += f" ({meaning})"
        if not self._console or not (printed := self._console.summary()):
            return text
        log.warning("The console of machine %s ended with: %s", self.id, self._console.transcript())
        return f"{text}, and printed: {printed}"

    def failure(self, what: str) -> HostError:
        """Words a failed start or save, with all that the machine can tell of the cause."""
        failure = "Cannot save the sandbox" if self.in_service else "Cannot start a sandbox"
        console = self._console
        if _DISK_FULL in what.lower() or (console and console.has_printed(_DISK_FULL.encode())):
            return disk_full(failure, f" ({self.directory.parent})")
        if self.record and not self.in_service and self.cgroup.ran_out_of_memory():
            what += ", and the host killed one of its processes for lack of memory"
        if self.exited.done():
            return HostError(f"{failure}: {what}; {self.describe_crash()}. {CHECK_THE_HOST}")
        printed = f" It printed: {summary}" if console and (summary := console.summary()) else ""
        return HostError(f"{failure}: {what}. {CHECK_THE_HOST}{printed}")

    def close_events(self) -> None:
        """Closes the daemon's end of `events`, if it is open."""
        if self.events:
            self.events.close()
        self.events = None

    async def remove(self) -> None:
        """Frees everything, from any state. The processes die before their files go."""
        self.close_events()
        while self.listeners:
            os.close(self.listeners.popitem()[1])
        if self._console:
            self._console.close()
        await in_thread(self._remove)
        if self._children:
            await asyncio.wait(self._children, timeout=deadlines.TEARDOWN_S)

    def _remove(self) -> None:
        if self.record:
            self.cgroup.remove()
            for stray in self.record["strays"]:
                remove_if_present(stray)
        with suppress(FileNotFoundError):
            shutil.rmtree(self.directory)

    def _signal(self, number: int) -> None:
        if "pid" in self.record and not self.exited.done():
            with suppress(ProcessLookupError):
                os.kill(self.record["pid"], number)

    def _follow(self, exited: asyncio.Future[int | None]) -> None:
        self._children.append(exited)
        exited.add_done_callback(lambda _: self.exited.set_result(exited.result()))

    def _write_record(self) -> None:
        fresh = self.directory / f"{_RECORD}.new"
        fresh.write_text(json.dumps(self.record))
        fresh.rename(self.directory / _RECORD)
