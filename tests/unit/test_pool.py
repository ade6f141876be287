"""The pool's races, with clones that start when the test says so."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from vmpool import AtCapacity, HostError
from vmpool.config import LimitsConfig, PoolConfig
from vmpool.guests import burst_gate
from vmpool.guests.burst_gate import BurstGate
from vmpool.guests.reaper import Reaper
from vmpool.pool import pool as pool_module
from vmpool.pool.pool import Pool

OPEN_GATE = BurstGate()
OPEN_GATE.note_demand = lambda: None


class FakeGuest:
    ended = removed = False
    on_failure = None

    machine = SimpleNamespace(suspend=lambda: None)

    def suspend(self):
        pass

    def set_owner(self, on_failure):
        self.on_failure = on_failure

    def end(self):
        self.ended = True

    async def remove(self):
        self.removed = True


class Source:
    def __init__(self):
        self.made = []
        self._outcomes = asyncio.Queue()

    async def clone(self, yielding, pause):
        if pause:
            await pause()
        if error := await self._outcomes.get():
            raise error
        self.made.append(FakeGuest())
        return self.made[-1]

    async def finish(self, count=1, error=None):
        for _ in range(count):
            self._outcomes.put_nowait(error)
        await settle()


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


@asynccontextmanager
async def open_pool(min_ready=0, max_ready=0, gate=OPEN_GATE, **limits):
    source, config = Source(), PoolConfig(min_ready=min_ready, max_ready=max_ready)
    pool = Pool("p", config, LimitsConfig(**limits), source.clone, gate, Reaper(OPEN_GATE), lambda: True)
    pool.start(FakeGuest())
    try:
        yield pool, source
    finally:
        await pool.close()


async def claims(pool, tenants):
    started = [asyncio.create_task(pool.claim(tenant)) for tenant in tenants]
    await settle()
    return started


async def test_the_pool_grows_to_its_maximum_with_demand_and_shrinks_in_quiet(monkeypatch):
    monkeypatch.setattr(pool_module, "_SHRINK_EVERY_S", 3600)
    async with open_pool(1, 3) as (pool, source):
        await claims(pool, "a" * 6)
        await source.finish(8)
        assert (pool.status()["ready"], pool.status()["starting"]) == (3, 0)
        monkeypatch.setattr(pool_module, "_SHRINK_EVERY_S", 0.001)
        await claims(pool, "a" * 4)
        await source.finish(4)
        async with asyncio.timeout(20):
            while pool.status()["target"] > 1:
                await asyncio.sleep(0.001)
        assert pool.status()["ready"] == 1


async def test_tenants_take_turns_and_each_is_served_in_order():
    async with open_pool() as (pool, source):
        waiting = await claims(pool, "aaabbc")
        await source.finish(6)
        assert [source.made.index(claim.result()) for claim in waiting] == [0, 3, 5, 1, 4, 2]


async def test_one_tenant_cannot_shut_another_out_of_a_full_queue():
    async with open_pool(max_waiting=3) as (pool, source):
        waiting = await claims(pool, "aaaab")
        assert [claim.done() and type(claim.exception()) for claim in waiting] == [
            False,
            False,
            AtCapacity,
            AtCapacity,
            False,
        ]
        await source.finish(3)


async def test_a_wait_has_a_deadline():
    async with open_pool(claim_timeout_s=0.001) as (pool, _):
        with pytest.raises(AtCapacity, match="none was ready"):
            await pool.claim("a")
        assert pool.status()["waiting"] == 0


@pytest.mark.parametrize("turns", range(5))
async def test_a_claim_cancelled_as_its_clone_arrives_loses_no_clone(turns):
    async with open_pool() as (pool, source):
        first, second = await claims(pool, "ab")
        finishing = asyncio.create_task(source.finish())
        for _ in range(turns):
            await asyncio.sleep(0)
        first.cancel()
        await finishing
        owner = second if first.cancelled() else first
        assert owner.result() is source.made[0]
        second.cancel()


async def test_repeated_failures_reach_the_callers_and_the_pool_recovers(monkeypatch):
    monkeypatch.setattr(pool_module, "_FIRST_BACKOFF_S", 0.001)
    async with open_pool(1, 1) as (pool, source):
        await pool.claim("a")
        (claim,) = await claims(pool, "a")
        await source.finish(2, HostError("the disk is full"))
        assert not claim.done()
        while not claim.done():
            await source.finish(pool.status()["starting"], HostError("the disk is full"))
        with pytest.raises(HostError, match="the disk is full"):
            await claim
        await source.finish()
        async with asyncio.timeout(20):
            while pool.status()["last_error"]:
                await asyncio.sleep(0.001)
        assert await pool.claim("a") is source.made[0]


async def test_closing_refuses_the_waiting_and_removes_the_ready():
    async with open_pool(2, 2) as (pool, source):
        await source.finish()
    assert source.made[0].removed
    async with open_pool() as (pool, source):
        (claim,) = await claims(pool, "a")
    with pytest.raises(AtCapacity, match="stopping"):
        await claim


async def test_refill_waits_out_a_burst_unless_a_caller_is_waiting(monkeypatch):
    monkeypatch.setattr(burst_gate, "time", SimpleNamespace(monotonic=lambda: 100))
    async with open_pool(2, 2, BurstGate()) as (pool, source):
        await source.finish()
        await claims(pool, "aa")
        assert pool.status()["starting"] == 0
        (claim,) = await claims(pool, "a")
        await source.finish()
        assert claim.result() is source.made[1]


def test_demand_that_lasts_holds_nothing_back(monkeypatch):
    gate, held = BurstGate(), []
    for step in range(100):
        monkeypatch.setattr(burst_gate, "time", SimpleNamespace(monotonic=lambda step=step: 100 + step / 100))
        gate.note_demand()
        held.append(gate.due_in_s() > 0)
    assert held == [True] * 50 + [False] * 50
