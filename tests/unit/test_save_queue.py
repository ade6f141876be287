"""Who may save when, on a host whose room the test sets."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from vmpool import AtCapacity, HostError
from vmpool.config import Config, LiveConfig
from vmpool.host.capacity import HostCapacity
from vmpool.runtimes.interface import SaveCost
from vmpool.service.lifecycle import save_queue
from vmpool.service.lifecycle.save_queue import SaveQueue, saves_per_tenant

RESERVE_MIB = Config().limits.reserve_disk_mib
SMALL = SaveCost(1, 1)


@pytest.fixture
def start_save(monkeypatch):
    """The host has 1,000 MiB of memory, and as much disk beyond its reserve."""
    capacity = HostCapacity(4000, 1000, RESERVE_MIB + 1000)
    admission = SimpleNamespace(capacity=capacity, measure=lambda: capacity)
    monkeypatch.setattr(save_queue, "cost_of_saving", lambda guest, *_: guest.cost)
    monkeypatch.setattr(save_queue, "in_thread", lambda work: asyncio.sleep(0, work()))
    queue = SaveQueue(LiveConfig(Config()), admission, free_storage=lambda *_: [])

    async def start(tenant, cost=SMALL, runtime="gvisor", urgent=False):
        origin = SimpleNamespace(host_disk_mib=600 if runtime == "firecracker" else 0)
        guest, lease = SimpleNamespace(cost=cost), SimpleNamespace(tenant=tenant)
        sandbox = SimpleNamespace(guest=guest, origin=origin, lease=lease, held=nullcontext)
        save = SimpleNamespace(began=False, finish=asyncio.Event())

        async def run():
            async with queue.admitted(sandbox, lasting=True, urgent=urgent):
                save.began = True
                await save.finish.wait()

        save.task = asyncio.create_task(run())
        await settle()
        return save

    return start


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.mark.parametrize("other", [{"tenant": "other"}, {"tenant": "busy", "urgent": True}])
async def test_a_tenants_saves_wait_in_order_and_hold_up_nobody_else(start_save, other):
    most = saves_per_tenant()
    saves = [await start_save("busy") for _ in range(most + 3)]
    assert [save.began for save in saves] == [True] * most + [False] * 3
    assert (await start_save(**other)).began
    saves[most].task.cancel()
    saves[0].finish.set()
    await settle()
    assert [save.began for save in saves[most:]] == [False, True, False]


@pytest.mark.parametrize("cost", [SaveCost(disk_mib=600), SaveCost(memory_mib=600)])
async def test_a_save_that_fits_only_alone_waits_for_the_others(start_save, cost):
    first, second = await start_save("one", cost), await start_save("other", cost)
    assert (first.began, second.began) == (True, False)
    first.finish.set()
    await settle()
    assert second.began


@pytest.mark.parametrize(
    ("cost", "runtime", "error"),
    [
        (SaveCost(disk_mib=1001), "gvisor", HostError),
        # It would leave no room for its own disk of 600 MiB.
        (SaveCost(disk_mib=401), "firecracker", HostError),
        (SaveCost(memory_mib=1001), "gvisor", AtCapacity),
    ],
)
async def test_a_save_that_cannot_fit_is_refused_unless_it_is_urgent(start_save, cost, runtime, error):
    with pytest.raises(error, match="still running"):
        await (await start_save("tenant", cost, runtime)).task
    assert (await start_save("tenant", cost, runtime, urgent=True)).began
