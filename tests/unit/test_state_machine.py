"""The real service on the fake runtime, driven at random. Nothing may be lost, and all must add up."""

import asyncio
from collections import Counter

import pytest
import uvloop
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.support.fake_host import ADMIN, FakeHost, fake_config
from vmpool import HostError, VmpoolError
from vmpool.host.capacity import HostCapacity
from vmpool.pool import pool as pool_module
from vmpool.saved.manifest import Manifest
from vmpool.service.admission import Resources
from vmpool.service.caller import Caller
from vmpool.service.sandboxes.sandbox import Ended, Frozen, Paused, Running

MEMORY_MIB = {"small": 128, "large": 384}
MAX_SANDBOXES, TENANT_QUOTA, BUDGET_MIB = 6, 4, 1280
TENANTS = st.sampled_from("abc")
POOLS = st.sampled_from(list(MEMORY_MIB))
INDEX = st.integers(0, 20)
TURNS = st.sampled_from([0, 1, 3, None])
"""Of the loop, before the next step. Few leave work half done, and None waits until nothing moves."""
FAILURE = HostError("It failed.")


def configuration(max_ready):
    pools = {
        name: {"memory_mib": memory_mib, "min_ready": min(1, max_ready), "max_ready": max_ready}
        for name, memory_mib in MEMORY_MIB.items()
    }
    limits = {"max_sandboxes": MAX_SANDBOXES, "max_waiting": 3, "reserve_memory_mib": 0}
    return fake_config(pools, limits=limits, quota={"max_sandboxes": TENANT_QUOTA})


def on_a_sandbox(**strategies):
    """Makes a rule that takes a sandbox. A precondition cannot, since threads decide when one exists."""

    def decorate(action):
        def act(machine, index, **arguments):
            if found := list(machine.host.sandboxes):
                action(machine, found[index % len(found)], **arguments)

        act.__name__ = action.__name__
        return rule(index=INDEX, **strategies)(act)

    return decorate


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop, self.host = uvloop.new_event_loop(), FakeHost(configuration(2))
        self.host.capacity = HostCapacity(BUDGET_MIB, BUDGET_MIB, 1 << 20)
        self.host.patches.setattr(pool_module, "_FIRST_BACKOFF_S", 0)
        self.calls = []
        self.given = set()
        """The ids that callers were given."""
        self.may_end = set()
        """The sandboxes that somebody ended or gave a time-out, or whose machine or agent failed."""
        self.paused_by_users = set()
        """Those that were paused on request, and that nobody has asked to resume."""
        self.ever_resumed = set()
        self.evidence = set()
        """Those that were quarantined, until an admin's call or the death of their machine."""
        self.values = {}
        """What each sandbox was told to remember."""
        self.deadlines = {}
        """The last time-out that each sandbox's owner was told is set."""
        self.loop.run_until_complete(self.host.start())

    def step(self, action, turns):
        async def run():
            action()
            if turns is None:
                await self.host.at_rest()
            for _ in range(turns or 0):
                await asyncio.sleep(0)

        self.loop.run_until_complete(run())

    def call(self, caller, method, then=lambda result: None, **parameters):
        async def send():
            then(await self.host.call(method, caller, **parameters))

        self.calls.append(self.loop.create_task(send()))

    def call_on(self, sandbox, method, turns, caller=None, then=lambda result: None, **parameters):
        caller = caller or Caller(sandbox.lease.tenant)
        self.step(lambda: self.call(caller, method, then, sandbox=sandbox.id, **parameters), turns)

    @initialize(pools=st.lists(POOLS, min_size=1, max_size=2))
    def begin_with_sandboxes(self, pools):
        async def create(pool):
            box = (await self.host.call("create", Caller("a"), pool=pool))["id"]
            await self.host.call("run_code", Caller("a"), sandbox=box, code=f"kept={box}")
            self.given.add(box)
            self.values[box] = box

        for pool in pools:
            self.loop.run_until_complete(create(pool))

    @rule(tenant=TENANTS, pool=POOLS, once=st.booleans(), count=st.integers(1, 3), turns=TURNS)
    def claim(self, tenant, pool, once, count, turns):
        def claim():
            for _ in range(count):
                if once:
                    self.call(Caller(tenant), "run_code", pool=pool, code="wait")
                else:
                    self.call(Caller(tenant), "create", lambda made: self.given.add(made["id"]), pool=pool)

        self.step(claim, turns)

    @rule(step=st.sampled_from(["saves", "restores"]), turns=TURNS)
    def hold_up_the_runtime_or_let_it_go(self, step, turns):
        gate = getattr(self.host.world, step)
        self.step(gate.open if gate.is_closed else lambda: setattr(gate, "is_closed", True), turns)

    @rule(count=st.integers(1, 3), error=st.sampled_from([None, FAILURE]), turns=TURNS)
    def end_held_steps(self, count, error, turns):
        gates = self.host.world.saves, self.host.world.restores
        self.step(lambda: [gate.let_through(count, error) for gate in gates], turns)

    @rule(index=INDEX, turns=TURNS)
    def cancel(self, index, turns):
        waiting = [call for call in self.calls if not call.done()]
        self.step(lambda: waiting and waiting[index % len(waiting)].cancel(), turns)

    @rule(turns=TURNS)
    def end_cells(self, turns):
        self.step(lambda: [agent.end_waits() for agent in self.host.world.agents.values()], turns)

    @on_a_sandbox(method=st.sampled_from(["pause", "pause", "resume"]), turns=TURNS)
    def pause_or_resume(self, sandbox, method, turns):
        def note(_):
            if method == "pause" and sandbox.id not in self.ever_resumed:
                self.paused_by_users.add(sandbox.id)

        if method == "resume":
            self.expect_a_resume(sandbox)
        self.call_on(sandbox, method, turns, then=note)

    def expect_a_resume(self, sandbox):
        self.ever_resumed.add(sandbox.id)
        self.paused_by_users.discard(sandbox.id)

    @on_a_sandbox(count=st.integers(1, 2), turns=TURNS)
    def fork(self, sandbox, count, turns):
        def note(children):
            self.given.update(child["id"] for child in children)
            # A copy gets its parent's time-out.
            if sandbox.lease.deadline:
                self.may_end.update(child["id"] for child in children)
            if parent in self.values:
                self.values |= {child["id"]: self.values[parent] for child in children}

        parent = sandbox.id
        self.call_on(sandbox, "fork", turns, then=note, count=count)

    @on_a_sandbox(term_s=st.sampled_from([0, 1000, 2000]), turns=TURNS)
    def change_the_deadline(self, sandbox, term_s, turns):
        def note(_):
            self.deadlines[sandbox.id] = term_s

        self.may_end.add(sandbox.id)
        self.call_on(sandbox, "term.set", turns, then=note, term_s=term_s)

    @on_a_sandbox(can_be_saved=st.booleans())
    def quarantine(self, sandbox, can_be_saved):
        saves = self.host.world.saves
        is_undisturbed = all(call.done() for call in self.calls)
        saves.error = None if can_be_saved else FAILURE
        self.step(lambda: self.call(ADMIN, "quarantine", sandboxes=[sandbox.id]), None)
        saves.error = None
        # An admin's earlier call may still be waiting for its turn, and a machine may be dying.
        if is_undisturbed and sandbox.id not in self.may_end:
            self.evidence.add(sandbox.id)

    @on_a_sandbox(turns=TURNS)
    def release(self, sandbox, turns):
        self.evidence.discard(sandbox.id)
        self.expect_a_resume(sandbox)
        self.call_on(sandbox, "resume", turns, ADMIN)

    @on_a_sandbox(how=st.sampled_from(["owner", "admin", "crash", "agent"]), turns=TURNS)
    def end_a_sandbox(self, sandbox, how, turns):
        self.may_end.add(sandbox.id)
        if how in ("admin", "crash"):
            self.evidence.discard(sandbox.id)
        if how in ("owner", "admin"):
            self.call_on(sandbox, "kill", turns, ADMIN if how == "admin" else None)
        elif how == "crash" and sandbox.resident:
            self.host.crash(sandbox.resident.machine)
            self.loop.run_until_complete(asyncio.wait([sandbox.resident.machine.exited]))
        elif sandbox.resident:
            self.step(self.host.agent_of(sandbox.id).break_the_protocol, turns)

    @rule(max_ready=st.integers(0, 3))
    def reload(self, max_ready):
        async def reload():
            assert (await self.host.call("reload", ADMIN))["rolled"] == []

        self.host.config = configuration(max_ready)
        self.loop.run_until_complete(reload())

    @rule()
    def restart(self):
        self.step(self.let_the_runtime_go, 0)
        self.loop.run_until_complete(self.host.stop("restarting"))
        self.loop.run_until_complete(self.host.start())
        # Their callers would pick the one-shots up.
        self.given.update(sandbox.id for sandbox in self.host.sandboxes if sandbox.lease.once)
        self.may_end.update(sandbox.id for sandbox in self.host.sandboxes if sandbox.lease.once)

    @rule()
    def stop_and_start(self):
        self.step(self.let_the_runtime_go, 0)
        self.loop.run_until_complete(self.host.stop())
        self.loop.run_until_complete(self.host.start())

    @rule(seconds=st.sampled_from([1000, 100_000]), turns=TURNS)
    def let_time_pass(self, seconds, turns):
        # One that holds no work just ends.
        self.may_end.update(box.id for box in self.host.sandboxes if box.id not in self.values)
        self.step(lambda: self.host.skip_time(seconds), turns)

    @on_a_sandbox(turns=TURNS)
    def use(self, sandbox, turns):
        def note(_):
            self.values[sandbox.id] = "used"

        if sandbox.id not in self.values and not sandbox.lease.once:
            self.call_on(sandbox, "run_code", turns, then=note, code="kept=used")

    @on_a_sandbox(turns=TURNS)
    def lose_the_client(self, sandbox, turns):
        if sandbox.id not in self.values:
            self.may_end.add(sandbox.id)
        manager = self.host.service.manager
        self.step(lambda: manager.in_background(manager.let_go(sandbox)), turns)

    @rule(turns=TURNS)
    def run_short_of_memory(self, turns):
        self.may_end.update(box.id for box in self.host.sandboxes if box.lease.once)
        self.loop.run_until_complete(self.host.service._evictor._relieve_memory(0, set()))
        self.step(lambda: None, turns)

    @rule(turns=TURNS)
    def fill_the_disk(self, turns):
        self.may_end.update(
            box.id for box in self.host.sandboxes if box.is_paused and box.id not in self.paused_by_users
        )
        self.step(lambda: self.host.service.saver.free_storage(1, None), turns)

    @rule()
    def everything_adds_up_at_rest(self):
        self.step(self.let_the_runtime_go, None)
        self.loop.run_until_complete(self.host.until(self.is_at_rest))
        admission, resident = self.host.service.local.admission, self.host.sandboxes.resident.values()
        pools = self.host.service.pools.status()
        assert admission.total.memory_mib == sum(sandbox.lease.memory_mib for sandbox in resident)
        assert sum(held.sandboxes for held in admission.by_tenant.values()) == admission.total.sandboxes
        # Each pool also has one machine prepared.
        assert len(self.host.machines()) == len(resident) + sum(pool["ready"] + 1 for pool in pools.values())
        for name, pool in pools.items():
            assert pool["ready"] <= self.host.config.pools[name].max_ready
        for sandbox in self.host.sandboxes:
            assert not (sandbox.lease.quarantine and isinstance(sandbox.state, Running))
            # A call that was cancelled may have set another.
            if self.deadlines.get(sandbox.id) and not any(call.cancelled() for call in self.calls):
                assert sandbox.lease.term_s == self.deadlines[sandbox.id]
            if isinstance(sandbox.state, Paused):
                assert Manifest.read(sandbox.state.saved.directory).lease == sandbox.lease

    def let_the_runtime_go(self):
        self.host.world.saves.open()
        self.host.world.restores.open()

    def is_at_rest(self):
        service = self.host.service
        is_changing = service.manager.tasks or any(sandbox.lock.locked() for sandbox in self.host.sandboxes)
        is_filled = all(pool["settled"] for pool in service.pools.status().values())
        return is_filled and not (is_changing or service.local.admission.arriving)

    @invariant()
    def no_limit_is_passed(self):
        admission = self.host.service.local.admission
        leases = [sandbox.lease for sandbox in self.host.sandboxes.resident.values()]
        assert len(leases) + admission.arriving == admission.total.sandboxes
        assert len(leases) <= MAX_SANDBOXES
        assert sum(lease.memory_mib for lease in leases) <= BUDGET_MIB
        assert max(Counter(lease.tenant for lease in leases).values(), default=0) <= TENANT_QUOTA
        assert len({lease.machine for lease in leases}) == len(leases)

    @invariant()
    def each_lease_is_stored_where_its_state_says(self):
        rows = {lease.id: lease for lease in self.host.store.leases()}
        assert rows.keys() <= self.host.sandboxes.resident.keys()
        for sandbox in self.host.sandboxes:
            assert not isinstance(sandbox.state, Ended)
            assert isinstance(sandbox.state, Running | Frozen) == (sandbox.id in self.host.sandboxes.resident)
            if isinstance(sandbox.state, Paused):
                assert sandbox.state.saved.directory.exists()
            elif not sandbox.lease.once:
                assert rows[sandbox.id] == sandbox.lease

    @invariant()
    def nothing_is_lost(self):
        sandboxes = self.host.sandboxes.by_id
        assert self.given - self.may_end <= sandboxes.keys()
        assert all(sandboxes[box].lease.quarantine and sandboxes[box].lease.cut for box in self.evidence)

    def teardown(self):
        async def check_and_stop():
            try:
                self.let_the_runtime_go()
                await self.host.until(self.is_at_rest)
                for box, value in self.values.items():
                    await self.check_value(box, value)
            finally:
                await self.host.close()
            return await asyncio.gather(*self.calls, return_exceptions=True)

        try:
            outcomes = self.loop.run_until_complete(check_and_stop())
        finally:
            self.loop.close()
        expected = VmpoolError | asyncio.CancelledError | None
        assert [outcome for outcome in outcomes if not isinstance(outcome, expected)] == []
        admission = self.host.service.local.admission
        assert (admission.total, admission.by_tenant) == (Resources(), {})

    async def check_value(self, box, value):
        if box in self.may_end:
            return
        # So that a paused one finds room.
        for other in list(self.host.sandboxes.resident):
            if other not in self.values:
                await self.host.call("kill", ADMIN, sandbox=other)
        if self.host.sandboxes.by_id[box].is_paused:
            for other in list(self.host.sandboxes.resident):
                await self.host.call("resume", ADMIN, sandbox=other)
                await self.host.call("pause", ADMIN, sandbox=other)
        await self.host.call("resume", ADMIN, sandbox=box)
        assert (await self.host.call("run_code", ADMIN, sandbox=box, code="kept"))["value"] == value


TestLife = pytest.mark.slow(Life.TestCase)
# Threads decide the exact order of events, so a failure cannot be shrunk.
TestLife.settings = settings(max_examples=40, stateful_step_count=30, phases=[Phase.generate])
