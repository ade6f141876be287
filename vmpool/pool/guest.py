"""A running machine together with the link to its agent."""

import asyncio
from collections.abc import Callable

from vmpool.agent.link import AgentLink
from vmpool.errors import SandboxGone
from vmpool.runtimes.machine import Machine
from vmpool.runtimes.selection import RUNTIMES


class Guest:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.runtime: str = machine.record["runtime"]
        self.link = AgentLink(lambda: RUNTIMES[self.runtime].dial(machine), self._fail)
        self.on_failure: Callable[[str, str], None] | None = None
        """Tells the current owner a reason and its detail. The owner ends the guest."""
        self.ended = False
        machine.exited.add_done_callback(self._on_exit)

    def end(self, error: SandboxGone | None = None) -> None:
        """Fails all calls from now on. The machine is then the owner's to remove."""
        self.ended = True
        self.on_failure = None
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
