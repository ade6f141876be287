"""Defines the guest: a running machine together with the link to its agent."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from vmpool import deadlines
from vmpool.agent.connection import Channel
from vmpool.agent.link import AgentLink
from vmpool.errors import AtCapacity, HostError, SandboxGone, VmpoolError
from vmpool.guests.egress import EgressFds
from vmpool.host.tasks import in_thread, uncancellable
from vmpool.runtimes.interface import MachineSpec, Runtime
from vmpool.runtimes.machine import Machine
from vmpool.runtimes.selection import RUNTIMES
from vmpool.saved.artifacts import ArtifactStore
from vmpool.saved.origin import Origin

T = TypeVar("T")
log = logging.getLogger(__name__)

OnFailure = Callable[[str, str], None]
"""Takes a reason, as `SandboxGone` has it, and its detail."""

_IDLE_S = 2
_LOWER_EVERY_S = 5
SET_CLOCK_EVERY_S = 600


class Guest:
    """Joins a running machine and the link to its agent. It has one owner at a time: a pool, or a sandbox."""

    def __init__(self, machine: Machine, origin: Origin) -> None:
        self.machine = machine
        self.origin = origin
        self.runtime = RUNTIMES[origin.runtime]
        self.artifacts = ArtifactStore(machine.state_dir)
        self.link = AgentLink(lambda: self.runtime.dial(machine), self._fail)
        self.egress = EgressFds()
        self.ended = False
        self.copied_processes = ""
        """Names the programs that a copy of a user's sandbox has from its original."""
        self._on_failure: OnFailure | None = None
        self._before_save: Callable[[], None] | None = None
        self._calls_begun = 0
        self._idle_watch: asyncio.Task[None] | None = None
        self._exclusive: asyncio.Task[Any] | None = None
        self._lowering: asyncio.Task[None] | None = None
        self._clock_keeper: asyncio.Task[None] | None = None
        if origin.capabilities.has_own_clock:
            self._clock_keeper = asyncio.create_task(self._keep_clock_right())
        machine.exited.add_done_callback(self._on_exit)

    @property
    def spec(self) -> MachineSpec:
        return self.origin.spec(self.artifacts)

    def set_owner(self, on_failure: OnFailure | None) -> None:
        """Hands the guest to whoever is to hear of its failure, and must then remove it."""
        self._on_failure = on_failure

    def call_before_saves(self, callback: Callable[[], None]) -> None:
        """Registers what must happen before a save, which ends the guest's vsock connections."""
        self._before_save = callback

    async def open_runtime(self) -> Runtime:
        """Returns the version of the runtime that the machine runs on."""
        return await in_thread(lambda: self.origin.open_runtime(self.artifacts))

    async def open_egress(self) -> None:
        """Opens the descriptors on which its traffic first shows, unless they are open."""
        if not self.egress.fds:
            opened: dict[str, int] = {}
            try:
                await self.runtime.open_egress(self.machine, opened)
            finally:
                self.egress.fds = opened
                if self.ended:
                    self.egress.close()

    async def dial_tunnel(self) -> Channel:
        """Opens the gateway's channel to the agent, once no save is under way."""
        while True:
            if earlier := self._exclusive:
                await asyncio.wait([earlier])
            async with asyncio.timeout(deadlines.RECONNECT_S):
                tunnel = await self.runtime.dial_tunnel(self.machine)
            if self._exclusive in (None, earlier):
                return tunnel
            # A save began meanwhile.
            for fd in {tunnel.read_fd, tunnel.write_fd}:
                os.close(fd)

    async def open_events(self) -> None:
        """Connects the kernel's events again: after a save, a restart of the daemon, or a failure."""
        runtime = await self.open_runtime()
        while self._exclusive:
            await asyncio.wait([self._exclusive])
            await asyncio.sleep(0)
        if not self.ended:
            self.unsuspend()
            await runtime.open_events(self.machine, afresh=False)

    async def exclusively(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs work on the machine itself, such as a save. Ending the guest cancels the work."""
        self.link.check_open()
        self.unsuspend()
        self.machine.in_service = True
        self.machine.console.clear()
        if self._before_save:
            self._before_save()
        task = asyncio.create_task(self._after_lowering(work))
        self._exclusive = task
        try:
            await uncancellable(asyncio.wait([task]))
        finally:
            self._exclusive = None
        if task.cancelled() or task.exception():
            self.link.check_open()
        return task.result()

    async def _after_lowering(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Keeps the clean-up of one save from taking back the memory that the next one is given."""
        await self._stop_lowering()
        return await work()

    async def resume(self) -> None:
        """Lets the guest run and answer again after a save, or ends it."""
        try:
            await self.runtime.resume(self.machine, self.spec)
            self._lowering = asyncio.create_task(self._lower_memory_limit())
            await self.link.connect(deadlines.RUNTIME_CALL_S)
            if renewal := self.runtime.renewal():
                await self.link.call("renew", {"timeout_s": deadlines.RUNTIME_CALL_S, **renewal})
        except AtCapacity:
            # With every call taken, the clock stays behind by the length of the save.
            pass
        except (OSError, HostError) as error:
            log.warning("Machine %s did not go on after a save: %r", self.machine.id, error)
            self._fail("unresponsive", "it did not go on after it was stopped for a save")
            self.link.check_open()

    async def _lower_memory_limit(self) -> None:
        """Takes back the memory that a save was given, as the machine lets go of it."""
        lower = partial(self.runtime.lower_memory_limit, self.machine, self.spec)
        with suppress(OSError):
            while not self.ended and not await in_thread(lower):
                await asyncio.sleep(_LOWER_EVERY_S)

    async def _stop_lowering(self) -> None:
        if self._lowering:
            self._lowering.cancel()
            await asyncio.wait([self._lowering])

    async def _keep_clock_right(self) -> None:
        """Passes on the corrections that the host's clock gets, since a guest cannot reach a time server."""
        while True:
            await asyncio.sleep(SET_CLOCK_EVERY_S)
            # The long time-out keeps this from ending a sandbox that is only overloaded.
            arguments = {"timeout_s": deadlines.LONGEST_SAVE_S, "clock_ns": time.time_ns(), "slew": True}
            with suppress(VmpoolError):
                await self.link.call("renew", arguments)

    def suspend(self) -> None:
        """Stops a machine that would use CPU while idle. No user work may be running in it."""
        if self.machine.spins and not self._exclusive:
            self.machine.suspend()

    def unsuspend(self) -> None:
        """Lets the machine run. This comes before each of the owner's calls."""
        self._calls_begun += 1
        self.machine.unsuspend()

    def suspend_when_idle(self) -> None:
        """Arranges for `suspend`, once the agent reports that no user work runs."""
        if self.machine.spins and not (self._idle_watch or self.ended or self.machine.suspended):
            self._idle_watch = asyncio.create_task(self._wait_for_idleness())

    async def _wait_for_idleness(self) -> None:
        with suppress(VmpoolError):
            while not await self._stays_idle():
                pass
            self.suspend()
        self._idle_watch = None

    async def _stays_idle(self) -> bool:
        calls_begun = self._calls_begun
        await asyncio.sleep(_IDLE_S)
        if self.link.busy or calls_begun != self._calls_begun:
            return False
        answer = await self.link.call("idle", {"timeout_s": deadlines.RUNTIME_CALL_S})
        return answer.get("idle") is True and calls_begun == self._calls_begun

    def end(self, error: VmpoolError | None = None) -> None:
        """Fails all calls from now on. The machine is then the owner's to remove."""
        was_ended, self.ended = self.ended, True
        self._on_failure = None
        for task in (self._idle_watch, self._clock_keeper):
            if task:
                task.cancel()
        if self._exclusive and self._exclusive is not asyncio.current_task() and not was_ended:
            self._exclusive.cancel()
        self.egress.close()
        self.link.close(error or SandboxGone("The sandbox was removed.", "killed"))

    async def remove(self) -> None:
        """Ends the guest, and frees all that its machine holds."""
        self.end()
        if self._exclusive:
            await asyncio.wait([self._exclusive])
        await self._stop_lowering()
        await self.machine.remove()

    def _fail(self, reason: str, detail: str) -> None:
        if self._on_failure:
            self._on_failure(reason, detail)
        self.end(SandboxGone(detail, reason))

    def _on_exit(self, _: asyncio.Future[int | None]) -> None:
        if self.ended:
            return
        if self.machine.cgroup.ran_out_of_memory():
            self._fail("out_of_memory", "it ran out of memory, and the host ended all of it")
            return
        crash = self.machine.describe_crash()
        if self.machine.cgroup.ran_out_of_tasks():
            crash = f"it started more processes than its runtime could bear; {crash}"
        self._fail("crashed", crash)
