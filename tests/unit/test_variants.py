"""Claims that name a template or a size, on the fake runtime."""

import asyncio
import os
import time

import pytest

from tests.support.fake_host import ADMIN, fake_config
from vmpool import AtCapacity, BadRequest, HostError
from vmpool.admin.disk import measure
from vmpool.host.capacity import HostCapacity
from vmpool.images.templates import Template, Templates
from vmpool.pool import variant_pools
from vmpool.service.caller import Caller

POOL = {"templates": ["task-*"], "max_vcpus": 2, "max_memory_mib": 2048, "max_ready": 4}


@pytest.fixture
async def host(start_host):
    host = await start_host({"default": POOL})
    for name in ("task-a", "private"):
        add_template(host, name)
    return host


def add_template(host, name, **settings):
    templates = Templates(host.home)
    (image := templates.images / os.urandom(4).hex()).write_bytes(b"image")
    templates.save(name, Template(str(image), **settings))


def snapshots(host):
    return sorted(host.home.glob("variants/*"))


def pool(host):
    return host.service.pools.status()["default"]


async def use(host, **wanted):
    await host.call("kill", sandbox=await host.create(**wanted))


async def test_a_sandbox_keeps_its_template_and_size_through_a_pause_and_a_restart(host):
    box = await host.create_used(template="task-a", vcpus=2, memory_mib=2048, disk_mib=64)
    await host.call("pause", sandbox=box)
    await host.restart()
    assert await host.value_of(box, "kept") == "yes"
    shown = await host.call("get", sandbox=box)
    assert [shown[key] for key in ("template", "vcpus", "memory_mib", "disk_mib")] == ["task-a", 2, 2048, 64]
    assert host.service.local.admission.total.memory_mib == 2048


async def test_the_pools_own_template_and_size_need_no_variant(host):
    await use(host, template="empty", memory_mib=512)
    assert (pool(host)["variants"], snapshots(host)) == (0, [])


@pytest.mark.parametrize(
    ("wanted", "problem"),
    [
        ({"vcpus": 3}, "at most 2 in the pool `default`.*max_vcpus"),
        ({"min_memory_mib": 2049}, "at most 2048.*max_memory_mib"),
        ({"disk_mib": 1025}, "at most 1024.*max_disk_mib"),
        ({"memory_mib": 1}, "memory_mib"),
        ({"template": "../task-a"}, "template"),
        ({"template": "task-b"}, "has no template `task-b`"),
        ({"template": "private"}, "has no template `private`"),
        ({"template": "docker"}, "has no template `docker`"),
    ],
)
async def test_what_a_pool_does_not_offer_is_refused_and_leaves_nothing(host, wanted, problem):
    with pytest.raises(BadRequest, match=problem):
        await host.create(**wanted)
    assert (pool(host)["variants"], snapshots(host), host.service.local.admission.arriving) == (0, [], 0)


async def test_an_admin_may_name_any_template(host):
    assert (await host.call("create", ADMIN, template="private"))["template"] == "private"


async def test_a_snapshot_fixes_the_template_and_the_size(host):
    await host.call("snapshot", sandbox=await host.create(vcpus=2), name="saved")
    assert (await host.call("create", snapshot="saved", vcpus=2))["vcpus"] == 2
    for wanted in ({"vcpus": 1}, {"template": "task-a"}):
        with pytest.raises(BadRequest, match="fixes its template and its size: 2 vCPU"):
            await host.create(snapshot="saved", **wanted)


async def test_a_size_counts_against_the_quota_before_anything_boots(start_host):
    host = await start_host({"default": POOL}, quota={"max_memory_mib": 1024})
    with pytest.raises(AtCapacity, match="quota"):
        await host.create(memory_mib=2048)
    assert snapshots(host) == []


async def test_claims_at_once_share_one_snapshot_and_leave_clones_ready(host):
    boxes = await asyncio.gather(*(host.create(template="task-a") for _ in range(6)))
    await host.until(lambda: pool(host)["settled"])
    assert (len(set(boxes)), len(snapshots(host))) == (6, 1)
    host.world.restores.is_closed = True
    async with asyncio.timeout(10):
        await host.create(template="task-a")


async def test_an_unused_variant_gives_back_its_machines_and_later_its_snapshot(host, monkeypatch):
    await host.until(lambda: pool(host)["settled"])
    before = host.machines()
    await use(host, template="task-a")
    (snapshot,) = snapshots(host)
    made = (snapshot / "checksums.json").stat().st_mtime_ns
    monkeypatch.setattr(variant_pools, "_IDLE_S", 0)
    for _ in range(2):
        await host.service.pools.follow_files()
        await host.until(lambda before=before: host.machines() == before)
        await host.service.caches.tidy()
        await host.restart()
        await host.until(lambda: pool(host)["settled"])
        before = host.machines()
        await use(host, template="task-a")
    assert (snapshot / "checksums.json").stat().st_mtime_ns == made
    await asyncio.wait(host.service.pools.variants.retire_idle())
    os.utime(snapshot, (0, time.time() - 86401))
    await host.service.caches.tidy()
    assert snapshots(host) == []


async def test_only_so_many_idle_variants_stay_open(host, monkeypatch):
    monkeypatch.setattr(variant_pools, "_MOST_IDLE", 2)
    for size in range(128, 134):
        await use(host, memory_mib=size)
    assert (pool(host)["variants"], len(snapshots(host))) == (3, 6)


async def test_the_least_recently_used_snapshots_go_until_they_take_no_more_than_is_free(host):
    for size in (128, 129, 130):
        await use(host, memory_mib=size)
    await asyncio.wait(host.service.pools.variants.retire_idle())
    for age, snapshot in enumerate(found := snapshots(host)):
        (snapshot / "filler").write_bytes(b"x" * (1 << 20))
        os.utime(snapshot, (0, time.time() - age))
    await host.service.pools.variants.snapshots.trim(free_bytes=3 << 19)
    assert snapshots(host) == found[:2]


async def test_a_claim_never_gets_a_template_that_was_replaced_or_removed(host):
    await asyncio.gather(*(use(host, template="task-a") for _ in range(3)))
    add_template(host, "task-a", user="rebuilt")
    assert host.sandboxes.by_id[await host.create(template="task-a")].origin.template.user == "rebuilt"
    Templates(host.home).remove("task-a")
    with pytest.raises(BadRequest, match="has no template"):
        await host.create(template="task-a")


@pytest.mark.parametrize("is_open", [False, True])
async def test_a_reload_fails_no_claim_that_waits_for_a_variant(host, is_open):
    if is_open:
        await use(host, vcpus=2)
    host.world.restores.is_closed = True
    claim = host.begin("create", vcpus=2)
    await host.until(lambda: pool(host)["variants"] and host.service.local.admission.arriving)
    await host.at_rest()
    host.config = fake_config({"default": POOL | {"max_ready": 3}})
    reloading = host.begin("reload", ADMIN)
    await host.until(lambda: host.service.config.now.pools["default"].max_ready == 3)
    host.world.restores.open()
    await reloading
    assert (await claim)["vcpus"] == 2


async def test_a_template_that_cannot_start_says_why_and_leaves_nothing(host):
    await host.until(lambda: pool(host)["settled"])
    before = host.machines()
    host.world.saves.error = HostError("It broke.")
    with pytest.raises(HostError, match=r"Cannot start the template `task-a` with 1 vCPU.*It broke"):
        await host.create(template="task-a")
    await host.until(lambda: host.machines() == before)
    assert (pool(host)["variants"], snapshots(host)) == (0, [])
    host.world.saves.error = None
    await use(host, template="task-a")


async def test_a_start_outlasts_its_caller_and_serves_the_next(host):
    host.world.saves.is_closed = True
    claim = host.begin("create", template="task-a")
    await host.until(lambda: snapshots(host))
    claim.cancel()
    await asyncio.wait([claim])
    host.world.saves.open()
    await host.until(lambda: pool(host)["settled"])
    host.world.restores.is_closed = True
    async with asyncio.timeout(10):
        await host.create(template="task-a")


async def test_one_tenants_many_sizes_do_not_hold_up_anothers(host, monkeypatch):
    monkeypatch.setattr(variant_pools, "parallel_tasks", lambda: 1)
    host.world.saves.is_closed = True
    flood = [host.begin("create", Caller("greedy"), memory_mib=size) for size in range(128, 136)]
    await host.until(lambda: host.service.local.admission.arriving == len(flood))
    other = host.begin("create", vcpus=2)
    await host.until(lambda: host.service.local.admission.arriving > len(flood))
    host.world.saves.open()
    await other
    assert sum(claim.done() for claim in flood) == 2
    await asyncio.gather(*flood)


async def test_a_stop_refuses_those_who_wait_for_a_variant(host, monkeypatch):
    monkeypatch.setattr(variant_pools, "parallel_tasks", lambda: 1)
    host.world.restores.is_closed = True
    claims = [host.begin("create", memory_mib=size) for size in (128, 129)]
    await host.until(lambda: snapshots(host))
    await host.stop()
    for claim in claims:
        with pytest.raises(AtCapacity, match="stopping"):
            await claim
    assert host.machines() == set()
    host.world.restores.open()
    await host.start()


async def test_a_full_disk_costs_the_caches_before_any_sandbox(host):
    box = await host.create_used()
    await host.let_time_pass(901)
    others = [await host.create_used() for _ in range(2)]
    Templates(host.home).remove("private")
    for other in others:
        await use(host, template="task-a")
        host.measure_capacity = lambda: HostCapacity(1 << 16, 1 << 16, 0 if snapshots(host) else 1 << 20)
        await host.call("pause", sandbox=other)
        del host.measure_capacity
    assert await host.fate_of(box) == "paused"
    assert {usage.kind: usage.count for usage in measure(host.home) if usage.is_cache} == {
        "variants' snapshots": 0,
        "build cache": 0,
    }


async def test_a_variant_may_be_closed_while_its_files_are_being_looked_at(host):
    await use(host, template="task-a")
    variants = host.service.pools.variants
    tidying = asyncio.create_task(variants.tidy())
    await asyncio.sleep(0)
    await asyncio.gather(tidying, *variants.retire_idle())
    assert pool(host)["variants"] == 0
