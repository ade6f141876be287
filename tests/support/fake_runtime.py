"""A runtime for unit tests. Its machine is a sleeping process, and its agent runs in the test's own loop.

A cell `NAME=VALUE` stores a value, `NAME` gives it back, and `wait` runs until the test ends it.
"""

import asyncio
import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from guest_agent import protocol
from vmpool.agent.connection import Channel
from vmpool.host.cgroups import Limits
from vmpool.host.tasks import in_thread
from vmpool.runtimes.interface import Capabilities, SaveCost


class Gate:
    """Lets a step of the runtime pass, or holds it until the test says how it ends."""

    def __init__(self):
        self.is_closed = False
        self.error = None
        self._held = []

    @property
    def held(self):
        return [outcome for outcome in self._held if not outcome.done()]

    async def pass_through(self):
        if self.is_closed:
            self._held.append(outcome := asyncio.get_running_loop().create_future())
            await outcome
        if self.error:
            raise self.error

    def let_through(self, count=None, error=None):
        for outcome in self.held[:count]:
            if error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

    def open(self):
        self.is_closed = False
        self.let_through()


class Agent:
    """Speaks the agent's protocol."""

    def __init__(self, variables):
        self.variables = variables
        self.is_silent = False
        self.features = None
        """Without them, it speaks version 1."""
        self.waiting = set()
        self.egress = None
        self._stream = self._reader = None
        self._started = {}

    def accept(self):
        self.hang_up()
        self._stream, hosts_end = socket.socketpair()
        self._reader = protocol.FrameReader()
        hosts_end.setblocking(False)
        asyncio.get_running_loop().add_reader(self._stream, self._read)
        fd = hosts_end.detach()
        return Channel(fd, fd, outlives_connections=False)

    def hang_up(self):
        if self._stream:
            asyncio.get_running_loop().remove_reader(self._stream)
            self._stream.close()
        self._stream = None

    def close(self):
        self.hang_up()
        if self.egress:
            self.egress.close()

    def end_waits(self):
        while self.waiting:
            self._send([protocol.DONE, self.waiting.pop(), {}])

    def break_the_protocol(self):
        self._send([protocol.DONE, "nobody asked", {}])

    def _send(self, message, encode=protocol.frame):
        if self._stream:
            with suppress(OSError):
                self._stream.sendall(encode(self._reader.epoch, message))

    def _read(self):
        data = b""
        with suppress(OSError):
            data = self._stream.recv(1 << 20)
        if not data:
            self.hang_up()
        elif not self.is_silent:
            for message in self._reader.feed(data):
                self._handle(message)

    def _handle(self, message):
        match message:
            case [protocol.HELLO, _]:
                held = dict.fromkeys(self.waiting, 0)
                hello = [1, held] if self.features is None else [2, held, self.features]
                self._send([protocol.HELLO, *hello], protocol.greeting)
            case [protocol.QUIESCE]:
                self._send([protocol.QUIESCE])
            case [protocol.START, name, "cell", *_]:
                self._started[name] = True
            case [protocol.START, name, *_]:
                self._send([protocol.DONE, name, {}])
            case [protocol.INPUT, name, _, code, _] if self._started.pop(name, False):
                self._run_cell(name, code.decode())
            case [protocol.CANCEL, name] if name in self.waiting:
                self.waiting.remove(name)
                self._send([protocol.DONE, name, {"stopped": "cancelled"}])
            case [protocol.RELEASE, name]:
                self.waiting.discard(name)

    def _run_cell(self, name, code):
        variable, is_assignment, value = code.partition("=")
        if code == "wait":
            self.waiting.add(name)
        elif variable in self.variables and not is_assignment:
            self._send([protocol.OUTPUT, name, 0, "value", self.variables[variable].encode()])
            self._send([protocol.DONE, name, {"has_value": True}])
        else:
            if variable.isidentifier():
                self.variables[variable] = value
            self._send([protocol.DONE, name, {}])


class World:
    """Holds what outlives a daemon: the guests, and the test's hold on the runtime."""

    def __init__(self):
        self.agents = {}
        self.saves = Gate()
        self.restores = Gate()


class FakeRuntime:
    mounts_images = True
    name = "fake"
    capabilities = Capabilities(agent_file="agent.erofs", prepares_without_snapshot=True)
    tested_versions: ClassVar = {}
    world: ClassVar[World]
    version = fingerprint = "1"
    warning = None

    def __init__(self, programs):
        self.programs = programs
        self.versions = {self.name: self.version}

    @staticmethod
    def host_problem():
        return None

    @staticmethod
    def find(config, containers):
        return {}

    @staticmethod
    def unmet_minimum(config, version):
        return None

    async def boot(self, machine, spec, disk_from=None):
        await self.prepare(machine, spec, None)
        self.world.agents[machine.id] = Agent({})

    async def prepare(self, machine, spec, snapshot):
        # Without a cgroup, a machine's processes are found by this argument.
        seconds = f"3600.{int(machine.id, 16)}"
        await in_thread(lambda: machine.create(self.name, Limits(1, 1, 1), mark=seconds))
        await machine.set_guest_process(*await machine.spawn(["/bin/sleep", seconds]))

    async def restore(self, machine, spec, snapshot):
        if not machine.record:
            await self.prepare(machine, spec, snapshot)
        variables = json.loads(Path(snapshot, "memory").read_text())
        await self.world.restores.pass_through()
        self.world.agents[machine.id] = Agent(variables)

    async def save(self, machine, spec, snapshot):
        await self.world.saves.pass_through()
        Path(snapshot, "memory").write_text(json.dumps(self.world.agents[machine.id].variables))

    @staticmethod
    def save_cost(machine, spec):
        return SaveCost()

    @staticmethod
    def disk_in_memory(machine):
        return 0

    @staticmethod
    async def resume(machine, spec):
        machine.unsuspend()

    @staticmethod
    def lower_memory_limit(machine, spec):
        return True

    @classmethod
    async def dial(cls, machine):
        if machine.exited.done():
            raise ConnectionRefusedError
        return cls.world.agents[machine.id].accept()

    @staticmethod
    async def dial_tunnel(machine):
        return Channel(*os.pipe(), outlives_connections=True)

    @classmethod
    async def open_egress(cls, machine, into):
        agent = cls.world.agents[machine.id]
        if agent.egress:
            agent.egress.close()
        agent.egress, hosts_end = socket.socketpair()
        into["tunnel"] = hosts_end.detach()

    async def open_events(self, machine, afresh):
        machine.events = machine.events or socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    @staticmethod
    def renewal():
        return {}
