"""The real service on the fake runtime, with a state directory in memory and no sidecar processes."""

import asyncio
import os
import shutil
import signal
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.fake_runtime import FakeRuntime, World
from vmpool import SandboxGone
from vmpool.agent.call_id import CallId
from vmpool.audit import reading
from vmpool.config import Config
from vmpool.guests.burst_gate import BurstGate
from vmpool.host import cgroups
from vmpool.host.capacity import HostCapacity
from vmpool.images import rootfs
from vmpool.images.templates import Template, Templates
from vmpool.runtimes.selection import RUNTIMES
from vmpool.service import admission
from vmpool.service.api.context import Context
from vmpool.service.api.dispatch import Api
from vmpool.service.caller import Caller
from vmpool.service.lifecycle import activity, expiry, timekeeper
from vmpool.service.sandboxes import sandbox as sandbox_module
from vmpool.service.service import Service
from vmpool.service.sidecars import gateway_client, monitor_client
from vmpool.service.sidecars.policies import Policies
from vmpool.service.state import LocalState
from vmpool.service.store import Store

OWNER = Caller("shop")
ADMIN = Caller("root", admin=True)


class IdleSidecar:
    """Stands for the gateway's and the monitor's process, and takes every order."""

    is_listening = False

    def __init__(self, *_):
        self.pid, self.settings = 1, None

    def __class_getitem__(cls, _):
        return cls

    def listen(self, listener):
        listener.close()

    def tell(self, _, fds=()):
        for fd in fds:
            os.close(fd)

    async def ask(self, *_):
        pass

    def poll(self):
        pass

    async def close(self):
        pass


def fake_config(pools=None, **sections):
    usual = {"runtime": "fake", "template": "empty", "min_ready": 0, "max_ready": 0}
    pools = {name: usual | pool for name, pool in (pools or {"default": {}}).items()}
    base = {"gvisor": {"without_limits": True}, "monitor": {"enabled": False}}
    return Config.model_validate(base | sections | {"pools": pools})


class FakeHost:
    def __init__(self, config):
        self.config = config
        self.world = World()
        self.capacity = HostCapacity(1 << 16, 1 << 16, 1 << 20)
        self.gateway_allows = {}
        """By sandbox, the rules that the gateway was last given."""
        self._skipped_s = 0
        self.home = Path(tempfile.mkdtemp(dir="/dev/shm"))
        self.patches = pytest.MonkeyPatch()
        self._patch()
        self._make_images()

    async def start(self):
        self.store = Store(self.home)
        self.service = Service(LocalState(self.config, self.home, self.store), lambda: self.config)
        self.api, self.sandboxes = Api(self.service), self.service.local.sandboxes
        await self.service.start()
        self.service.begin_upkeep()

    async def stop(self, how="stopping", discards=False):
        self.service.local.phase.end(how, discards)
        async with asyncio.timeout(20):
            await self.service.wind_down()
            await self.service.close()
        self.store.close()

    async def restart(self):
        await self.stop("restarting")
        await self.start()

    async def close(self):
        try:
            self.world.saves.open()
            self.world.restores.open()
            self.world.saves.error = None
            for sandbox in list(self.sandboxes.resident.values()):
                if sandbox.lease.quarantine:
                    await self.call("kill", ADMIN, sandbox=sandbox.id)
            await self.stop(discards=True)
            assert self.machines() == set()
        finally:
            for agent in self.world.agents.values():
                agent.close()
            self.patches.undo()
            shutil.rmtree(self.home)

    async def call(self, method, caller=OWNER, on_leaving=None, **parameters):
        context = Context(caller, lambda *_: None, CallId.new(), "test")
        context.on_leaving = [] if on_leaving is None else on_leaving
        return await self.api.call(context, method, parameters)

    def begin(self, method, caller=OWNER, **parameters):
        return asyncio.create_task(self.call(method, caller, **parameters))

    async def create(self, **parameters):
        return (await self.call("create", **parameters))["id"]

    async def create_used(self, **parameters):
        box = await self.create(**parameters)
        await self.value_of(box, "kept=yes")
        return box

    async def fate_of(self, sandbox_id):
        """Gives "running", "paused", or the reason why the sandbox ended."""
        try:
            return "paused" if (await self.call("get", ADMIN, sandbox=sandbox_id))["paused"] else "running"
        except SandboxGone as error:
            return error.reason

    async def value_of(self, sandbox_id, code):
        return (await self.call("run_code", sandbox=sandbox_id, code=code))["value"]

    def audit(self, kind):
        return [record for record in reading.latest(self.home / "audit") if record["type"] == kind]

    def machines(self):
        return {path.name for path in self.home.glob("machines/*")}

    def machine_of(self, sandbox_id):
        return self.sandboxes.by_id[sandbox_id].resident.machine

    def agent_of(self, sandbox_id):
        return self.world.agents[self.machine_of(sandbox_id).id]

    def measure_capacity(self):
        return self.capacity

    def crash(self, machine):
        with suppress(ProcessLookupError):
            os.kill(machine.record["pid"], signal.SIGKILL)

    def skip_time(self, seconds):
        """Moves the clocks on. The loop has its own, so the sandboxes' timers are set anew."""
        self._skipped_s += seconds
        for sandbox in self.sandboxes:
            self.service.manager.set_timer(sandbox)

    async def let_time_pass(self, seconds):
        """Returns once all that falls due by then has happened."""
        self.skip_time(seconds)
        await self.until(
            lambda: not self.service.manager.tasks and not any(map(self._is_due, self.sandboxes))
        )

    async def until(self, condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.001)

    async def at_rest(self):
        """Returns once no thread works and the loop has had nothing new from one."""
        quiet_turns = 0
        while quiet_turns < 30:
            if any(thread.name == "vmpool-worker" for thread in threading.enumerate()):
                quiet_turns = 0
                await asyncio.sleep(0.001)
            quiet_turns += 1
            await asyncio.sleep(0)

    def _is_due(self, sandbox):
        due = expiry.next_expiry(sandbox, self.config)
        return due and due.in_s <= 0

    def _patch(self):
        def note_policy(policies, lease):
            self.gateway_allows[lease.id] = policies.allowed(lease)
            return for_gateway(policies, lease)

        for_gateway = Policies.for_gateway
        self.patches.setattr(time, "time", lambda real=time.time: real() + self._skipped_s)
        # Only for the sandboxes' clocks: threads hold deadlines on the monotonic one.
        clocks = SimpleNamespace(time=time.time, monotonic=lambda: time.monotonic() + self._skipped_s)
        for module in (expiry, sandbox_module, timekeeper):
            self.patches.setattr(module, "time", clocks)
        self.patches.setenv("VMPOOL_HOME", str(self.home))
        self.patches.setenv("VMPOOL_CACHE", str(self.home / "cache"))
        self.patches.setitem(RUNTIMES, "fake", FakeRuntime)
        self.patches.setattr(FakeRuntime, "world", self.world, raising=False)
        self.patches.setattr(cgroups, "available", lambda: False)
        self.patches.setattr(activity, "_GLANCE_S", 0.001)
        self.patches.setattr(BurstGate, "note_demand", lambda _: None)
        self.patches.setattr(Policies, "for_gateway", note_policy)
        self.patches.setattr(gateway_client, "GatewaySupervisor", IdleSidecar)
        self.patches.setattr(monitor_client, "Supervisor", IdleSidecar)
        self.patches.setattr(admission, "measure_capacity", lambda _: self.measure_capacity())

    def _make_images(self):
        templates = Templates(self.home)
        for directory in (templates.images, rootfs.agent_image().path):
            directory.mkdir(parents=True)
        for file in (rootfs.IMAGE, FakeRuntime.capabilities.agent_file):
            (rootfs.agent_image().path / file).touch()
        (templates.images / "empty").touch()
        templates.save("empty", Template(str(templates.images / "empty")))
