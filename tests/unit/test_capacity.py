"""The real pool and service on fake machines, driven at random. Capacity must add up after every step."""

import asyncio
import itertools
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvloop
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from vmpool import AtCapacity, HostError, SandboxGone
from vmpool.agent.call_id import CallId
from vmpool.config import Config
from vmpool.host.capacity import HostCapacity
from vmpool.pool import pool as pool_module
from vmpool.pool import pools as pools_module
from vmpool.guests.egress import EgressFds
from vmpool.pool.source import PoolSource
from vmpool.service import methods
from vmpool.service.admission import Resources
from vmpool.service.caller import Caller
from vmpool.service.api.context import Context
from vmpool.service.service import Service
from vmpool.service.store import Store

MEMORY_MIB = {"small": 128, "large": 384}
MAX_SANDBOXES, TENANT_QUOTA, BUDGET_MIB = 6, 4, 1280
TENANTS = st.sampled_from("abc")
INDEX = st.integers(0, 20)
TURNS = st.sampled_from([0, 1, 2, 3, 30])
"""Of the loop, before the next step. Few leave work half done."""


def configuration(max_ready):
    pools = {name: {"min_ready": min(1, max_ready), "max_ready": max_ready} for name in MEMORY_MIB}
    limits = {"max_sandboxes": MAX_SANDBOXES, "max_waiting": 3, "reserve_memory_mib": 0}
    return Config.model_validate(
        {
            "pools": pools,
            "limits": limits,
            "monitor": {"enabled": False},
            "quota": {"max_sandboxes": TENANT_QUOTA},
        }
    )


class FakeGuest:
    numbers = itertools.count()
    has_only_a_proxy = False

    def __init__(self, origin):
        self.origin, self.exits, self.on_failure = origin, EgressFds(), None
        self.machine = SimpleNamespace(id=str(next(self.numbers)), suspend=lambda: None)
        self.link = SimpleNamespace(call=self.call)
        self.answer = asyncio.get_running_loop().create_future()
        self.ended, self.removals, self.error = False, 0, None

    async def call(self, *_):
        await asyncio.wait([self.answer])
        if self.error:
            raise self.error
        return {}

    def rest(self):
        pass

    wake = suspend_when_idle = rest

    def finish_call(self):
        if not self.answer.done():
            self.answer.set_result(None)

    def end(self, error=None):
        self.ended, self.on_failure, self.error = True, None, self.error or error
        self.finish_call()

    def crash(self):
        if self.on_failure:
            self.on_failure("crashed", "its machine stopped")
        self.end(SandboxGone("crashed", "crashed"))

    async def remove(self):
        await asyncio.sleep(0)
        self.removals += 1


class FakeSource:
    runtime = SimpleNamespace(name="gvisor", version="0", warning=None)
    origin = SimpleNamespace(parts={}, template={"name": "fake"})
    snapshot = None

    def __init__(self, world, pool):
        sizes = {"vcpus": 1, "memory_mib": MEMORY_MIB[pool], "disk_mib": 16, "max_processes": 16}
        self.origin_fields = {
            "runtime": "gvisor",
            "runtime_version": "0",
            "sizes": sizes,
            "parts": {},
            "template": {"name": "fake"},
        }
        self.world = world

    def make(self):
        self.world.guests.append(FakeGuest(self.origin_fields))
        return self.world.guests[-1]

    async def clone(self, yielding, pause):
        if pause:
            await pause()
        self.world.starts.append(outcome := asyncio.get_running_loop().create_future())
        await outcome
        return self.make()


class Capacity(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.guests, self.starts, self.calls, self.given = [], [], [], []
        self.config, self.home = configuration(2), Path(tempfile.mkdtemp(dir="/dev/shm"))
        self.patches, self.loop, self.store = pytest.MonkeyPatch(), uvloop.new_event_loop(), Store(self.home)
        self.patches.setattr(pools_module, "open_supply", self._open_supply)
        self.patches.setattr(pool_module, "_FIRST_BACKOFF_S", 0)
        self.loop.run_until_complete(self._start())

    async def _open_supply(self, config, name, *_):
        source = FakeSource(self, name)
        return PoolSource(source), source.make()

    async def _start(self):
        self.service = Service(self.config, lambda: self.config, self.home, self.store)
        self.service.admission.room = HostCapacity(BUDGET_MIB, BUDGET_MIB, 1 << 20)
        self.service.lull.note_demand = lambda: None
        await self.service.start()

    def step(self, action, turns):
        async def run():
            action()
            for _ in range(turns):
                await asyncio.sleep(0)

        self.loop.run_until_complete(run())

    def call(self, tenant, method, **parameters):
        async def send():
            context = Context(self.service, Caller(tenant), lambda *_: None, CallId.new(), "test")
            result = await methods.call(context, method, parameters)
            if method == "create":
                self.given.append(result["id"])

        self.calls.append(asyncio.create_task(send()))

    def running(self, index):
        found = list(self.service.roster.running.values())
        return found[index % len(found)]

    @rule(
        tenant=TENANTS,
        pool=st.sampled_from(list(MEMORY_MIB)),
        once=st.booleans(),
        count=st.integers(1, 3),
        turns=TURNS,
    )
    def claim(self, tenant, pool, once, count, turns):
        method, more = ("run_code", {"code": "1"}) if once else ("create", {})
        self.step(lambda: [self.call(tenant, method, pool=pool, **more) for _ in range(count)], turns)

    @rule(count=st.integers(1, 4), fails=st.sampled_from([False, False, False, True]), turns=TURNS)
    def end_starts(self, count, fails, turns):
        def end():
            for start in [start for start in self.starts if not start.done()][:count]:
                start.set_exception(HostError("it failed")) if fails else start.set_result(None)

        self.step(end, turns)

    @rule(index=INDEX, turns=TURNS)
    def cancel(self, index, turns):
        waiting = [call for call in self.calls if not call.done()]
        self.step(lambda: waiting and waiting[index % len(waiting)].cancel(), turns)

    @rule(index=INDEX, turns=TURNS)
    def crash_a_machine(self, index, turns):
        living = [guest for guest in self.guests if not guest.ended]
        self.step(lambda: living and living[index % len(living)].crash(), turns)

    @precondition(lambda self: self.service.roster.running)
    @rule(index=INDEX, how=st.sampled_from(["kill", "expire", "answer"]), turns=TURNS)
    def end_a_sandbox(self, index, how, turns):
        def end():
            box = self.running(index)
            if how == "kill":
                for _ in range(2):
                    self.call(box.lease.tenant, "kill", sandbox=box.lease.id)
            elif how == "expire":
                box.lease.expires_at = time.time()
                box._check_clock()
            else:
                box.guest.finish_call()

        self.step(end, turns)

    @rule(max_ready=st.integers(0, 3))
    def reload(self, max_ready):
        async def reload():
            assert (await self.service.reload())["rolled"] == list(MEMORY_MIB)

        self.config = configuration(max_ready)
        self.loop.run_until_complete(reload())

    @invariant()
    def no_limit_is_passed(self):
        leases = [box.lease for box in self.service.roster.running.values()]
        assert len(leases) + self.service.admission.arriving <= MAX_SANDBOXES
        assert sum(lease.memory_mib for lease in leases) <= BUDGET_MIB
        assert max(Counter(lease.tenant for lease in leases).values(), default=0) <= TENANT_QUOTA
        assert len({lease.machine for lease in leases}) == len(leases)
        stored = {lease.id for lease in self.store.leases()}
        assert {lease.id for lease in leases if not lease.once} <= stored <= {lease.id for lease in leases}
        assert self.service.admission.total.sandboxes == len(leases) + self.service.admission.arriving

    @rule()
    def everything_adds_up_at_rest(self):
        self.step(lambda: None, 60)
        admission, running = self.service.admission, self.service.roster.running.values()
        pools = self.service.pools.status()
        waiting = sum(pool["waiting"] for pool in pools.values())
        assert admission.arriving == waiting
        assert admission.total.memory_mib == sum(box.lease.memory_mib for box in running) + sum(
            pool["waiting"] * MEMORY_MIB[name] for name, pool in pools.items()
        )
        assert sum(share.sandboxes for share in admission.by_tenant.values()) == admission.total.sandboxes
        living = [guest for guest in self.guests if not guest.ended]
        assert len(living) == len(running) + sum(pool["ready"] for pool in pools.values())
        assert all(guest.removals == guest.ended for guest in self.guests)
        assert all(box.lease.id in self.given or box.in_use for box in running)
        assert sum(not call.done() for call in self.calls) == waiting + sum(box.lease.once for box in running)
        assert sum(not start.done() for start in self.starts) == sum(
            pool["starting"] for pool in pools.values()
        )
        for name, pool in pools.items():
            assert pool["ready"] <= self.config.pools[name].max_ready
            assert not pool["waiting"] or (pool["starting"] and not pool["ready"])

    def teardown(self):
        async def stop():
            self.service.end("stopping")
            async with asyncio.timeout(20):
                await self.service.wind_down()
                await self.service.detach()
                return await asyncio.gather(*self.calls, return_exceptions=True)

        try:
            outcomes = self.loop.run_until_complete(stop())
            expected = AtCapacity | HostError | SandboxGone | asyncio.CancelledError | None
            assert all(isinstance(outcome, expected) for outcome in outcomes), outcomes
            assert [guest.removals for guest in self.guests] == [1] * len(self.guests)
            assert (self.service.admission.total, self.service.admission.by_tenant) == (Resources(), {})
            assert self.store.leases() == []
        finally:
            self.patches.undo()
            self.store.close()
            self.loop.close()
            shutil.rmtree(self.home)


TestCapacity = Capacity.TestCase
TestCapacity.settings = settings(max_examples=60, stateful_step_count=40)
