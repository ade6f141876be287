"""A running machine together with the link to its agent."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from vmpool import deadlines
from vmpool.agent.connection import Channel
from vmpool.agent.link import AgentLink
from vmpool.errors import SandboxGone, VmpoolError
from vmpool.pool.exits import Exits
from vmpool.runtimes.machine import Machine
from vmpool.runtimes.selection import RUNTIMES

_IDLE_S = 2


class Guest:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.runtime: str = machine.record["runtime"]
        self.link = AgentLink(lambda: RUNTIMES[self.runtime].dial(machine), self._fail)
        self.on_failure: Callable[[str, str], None] | None = None
        """Tells the current owner a reason and its detail. The owner ends the guest."""
        self.exits = Exits()
        self.ended = False
        self._calls_begun = 0
        self._resting: asyncio.Task[None] | None = None
        machine.exited.add_done_callback(self._on_exit)

    @property
    def has_only_a_proxy(self) -> bool:
        return RUNTIMES[self.runtime].resolver is None

    async def open_exits(self) -> None:
        if not self.exits.fds:
            opened: dict[str, int] = {}
            try:
                await RUNTIMES[self.runtime].open_exits(self.machine, opened)
            finally:
                self.exits.fds = opened
                if self.ended:
                    self.exits.close()

    async def dial_tunnel(self) -> Channel:
        return await RUNTIMES[self.runtime].dial_tunnel(self.machine)

    def rest(self) -> None:
        """Halts a machine that would spin. No user work may be running in it."""
        if self.machine.spins:
            self.machine.halt()

    def wake(self) -> None:
        """Comes before each of the owner's calls."""
        self._calls_begun += 1
        self.machine.wake()

    def rest_when_idle(self) -> None:
        if self.machine.spins and not (self._resting or self.ended or self.machine.halted):
            self._resting = asyncio.create_task(self._wait_for_idleness())

    async def _wait_for_idleness(self) -> None:
        with suppress(VmpoolError):
            while not await self._stays_idle():
                pass
            self.rest()
        self._resting = None

    async def _stays_idle(self) -> bool:
        calls_begun = self._calls_begun
        await asyncio.sleep(_IDLE_S)
        if self.link.busy or calls_begun != self._calls_begun:
            return False
        answer = await self.link.call("idle", {"timeout_s": deadlines.RUNTIME_CALL_S})
        return answer.get("idle") is True and calls_begun == self._calls_begun

    def end(self, error: SandboxGone | None = None) -> None:
        """Fails all calls from now on. The machine is then the owner's to remove."""
        self.ended = True
        self.on_failure = None
        if self._resting:
            self._resting.cancel()
        self.exits.close()
        self.link.close(error or SandboxGone("The sandbox was removed.", "killed"))

    async def remove(self) -> None:
        self.end()
        await self.machine.remove()

    def _fail(self, reason: str, detail: str) -> None:
        if self.on_failure:
            self.on_failure(reason, detail)
        self.end(SandboxGone(detail, reason))

    def _on_exit(self, _: asyncio.Future[int | None]) -> None:
        if self.ended:
            return
        if self.machine.cgroup.ran_out_of_memory():
            self._fail("out_of_memory", "it ran out of memory, and the host ended all of it")
        elif self.machine.cgroup.ran_out_of_tasks():
            self._fail("crashed", "it started more processes than its runtime could bear")
        else:
            self._fail("crashed", "its machine stopped")
