"""What gives way when the host is short of memory, disk or places."""

import shutil
import time
from dataclasses import replace

import pytest

from tests.support.fake_host import ADMIN, OWNER
from tests.support.fake_runtime import FakeRuntime
from vmpool import AtCapacity, HostError, SandboxGone
from vmpool.errors import StorageQuotaFull
from vmpool.runtimes.machine import Machine
from vmpool.saved.manifest import Manifest
from vmpool.saved.store import Saved, paused_key
from vmpool.service.caller import Caller
from vmpool.service.lifecycle import activity

MIB = 1 << 20
OTHER = Caller("other")
NO_DISK = HostError("The disk failed.")


def run_short_of_memory(host, until):
    """Each machine uses 400 MiB, and a quarter of that is missing until the condition holds."""
    short = host.capacity._replace(free_memory_mib=host.service.local.admission.reserve_memory_mib // 2 - 100)
    host.patches.setattr(Machine, "usage", lambda _: (400 * MIB, 0))
    host.measure_capacity = lambda: host.capacity if until() else short


def ready_clones(host):
    return host.service.pools.status()["default"]["ready"]


async def test_short_of_memory_ready_clones_go_before_any_sandbox(start_host):
    host = await start_host({"default": {"min_ready": 2, "max_ready": 2}})
    box, counts = await host.create_used(), []
    await host.until(lambda: ready_clones(host) == 2)
    run_short_of_memory(host, until=lambda: counts.append(ready_clones(host)) or 0 in counts)
    await host.until(lambda: 0 in counts or not host.sandboxes.resident)
    assert await host.fate_of(box) == "running"


async def test_short_of_memory_an_idle_sandbox_is_paused_and_one_in_a_call_is_not(host):
    busy, idle = await host.create_used(), await host.create_used()
    call = host.begin("run_code", sandbox=busy, code="wait")
    await host.until(lambda: host.agent_of(busy).waiting)
    run_short_of_memory(host, until=lambda: len(host.sandboxes.resident) < 2)
    await host.until(lambda: len(host.sandboxes.resident) < 2)
    assert (await host.fate_of(busy), await host.fate_of(idle)) == ("running", "paused")
    host.agent_of(busy).end_waits()
    await call
    assert await host.value_of(idle, "kept") == "yes"


async def test_sandboxes_stay_when_another_program_has_taken_more_than_they_hold(host):
    box, looks = await host.create_used(), []
    host.patches.setattr(Machine, "usage", lambda _: looks.append(1) or (20 * MIB, 0))
    host.capacity = host.capacity._replace(free_memory_mib=0)
    await host.until(lambda: len(looks) > 2 or not host.sandboxes.resident)
    assert await host.fate_of(box) == "running"


@pytest.mark.parametrize("can_be_saved", [True, False])
async def test_short_of_memory_frozen_evidence_is_saved_or_else_kept(host, can_be_saved):
    evidence, other = await host.create_used(), await host.create_used()
    host.world.saves.error = NO_DISK
    await host.call("quarantine", ADMIN, sandboxes=[evidence])
    host.world.saves.error, host.world.saves.is_closed = None, True
    run_short_of_memory(host, until=lambda: False)
    for _ in (evidence, other):
        await host.until(lambda: host.world.saves.held)
        host.world.saves.let_through(error=None if can_be_saved else NO_DISK)
    await host.service.manager.tasks.wait()
    fate = "paused" if can_be_saved else "running"
    assert (await host.fate_of(evidence), await host.fate_of(other)) == (fate, fate)


async def test_a_disk_in_memory_counts_as_it_is_written(start_host, monkeypatch):
    monkeypatch.setattr(activity, "WINDOW_S", 0.01)
    host = await start_host(limits={"reserve_memory_mib": 0})
    host.capacity = host.capacity._replace(memory_mib=1500, free_memory_mib=1500)
    host.patches.setattr(FakeRuntime, "disk_in_memory", staticmethod(lambda _: 900 * MIB))
    box = await host.create_used()
    await host.until(lambda: host.service.local.admission.promised_mib == 512 + 900)
    with pytest.raises(AtCapacity, match="promised"):
        await host.create()
    await host.call("kill", sandbox=box)
    assert host.service.local.admission.promised_mib == 0


async def test_a_lone_tenant_gets_the_whole_host_and_yields_its_idle_share_to_another(start_host):
    host = await start_host(limits={"max_sandboxes": 4})
    boxes = [await host.create_used() for _ in range(4)]
    with pytest.raises(AtCapacity):
        await host.create()
    call = host.begin("run_code", sandbox=boxes[0], code="wait")
    await host.until(lambda: host.agent_of(boxes[0]).waiting)
    for _ in range(2):
        await host.call("create", OTHER)
    with pytest.raises(AtCapacity):
        await host.call("create", OTHER)
    assert [await host.fate_of(box) for box in boxes] == ["running", "paused", "paused", "running"]
    host.agent_of(boxes[0]).end_waits()
    await call


async def forget(host, caller=OWNER, size=400_000):
    """Makes a sandbox of about that size, which the daemon pauses."""
    box = (await host.call("create", caller))["id"]
    await host.call("run_code", caller, sandbox=box, code="kept=yes")
    host.agent_of(box).variables["ballast"] = "x" * size
    await host.service.manager.let_go(host.sandboxes.by_id[box])
    return box


def limit_the_disk(host, mib):
    reserve_mib, saved = host.config.limits.reserve_disk_mib, lambda: host.service.local.saved
    host.measure_capacity = lambda: host.capacity._replace(
        free_disk_mib=reserve_mib + (mib * MIB - saved().paused_bytes.total()) // MIB
    )


async def test_a_full_quota_loses_the_oldest_that_the_daemon_paused_and_the_caller_is_told(start_host):
    host = await start_host(quota={"max_stored_mib": 1})
    others = await forget(host, OTHER)
    oldest, by_user = await forget(host), await forget(host)
    await host.call("pause", sandbox=by_user)
    assert await host.fate_of(oldest) == "paused"
    middle, newest = await forget(host), await forget(host)
    await host.restart()
    fates = [await host.fate_of(box) for box in (others, oldest, by_user, middle, newest)]
    assert fates == ["paused", "storage", "paused", "storage", "paused"]
    with pytest.raises(SandboxGone, match=r"paused it at .* UTC, and removed it at .* UTC .*max_stored_mib"):
        await host.value_of(oldest, "kept")


async def test_nothing_goes_for_a_save_that_would_not_fit_even_then(start_host):
    host = await start_host(quota={"max_stored_mib": 1})
    small, by_user = await forget(host, size=1), await forget(host, size=800_000)
    await host.call("pause", sandbox=by_user)
    with pytest.raises(StorageQuotaFull, match="still running"):
        await forget(host)
    assert await host.fate_of(small) == "paused"


async def test_a_full_disk_loses_neither_what_a_user_paused_nor_evidence(host):
    limit_the_disk(host, 2)
    by_user, evidence = await forget(host), await forget(host)
    await host.call("pause", sandbox=by_user)
    await host.call("quarantine", ADMIN, sandboxes=[evidence])
    forgotten = [await forget(host) for _ in range(8)]
    fates = [await host.fate_of(box) for box in (by_user, evidence, forgotten[0], forgotten[-1])]
    assert fates == ["paused", "paused", "storage", "paused"]
    with pytest.raises(SandboxGone, match="the host's disk was full"):
        await host.value_of(forgotten[0], "kept")


def multiply_saves(home, count):
    """Copies the one paused sandbox under new ids, which is much quicker than making each."""
    (original,) = home.glob("saved/*")
    manifest = Manifest.read(original)
    for number in range(count):
        lease = replace(manifest.lease, id=f"sb{number:024x}")
        (directory := original.with_name(paused_key(lease.id))).mkdir()
        shutil.copy(original / "memory", directory)
        replace(manifest, lease=lease, saved_at=time.time()).write(directory)


@pytest.mark.slow
async def test_ten_thousand_forgotten_sandboxes_stay_within_the_disk_and_a_start_reads_none(host):
    limit_the_disk(host, 39)
    first = await forget(host, size=1)
    await host.stop()
    multiply_saves(host.home, 9_900)
    await host.start()
    for _ in range(200):
        await forget(host, size=1)
    await host.stop()
    on_disk = sum(path.stat().st_blocks * 512 for path in host.home.glob("saved/*/memory"))
    assert 38 * MIB < on_disk <= 40 * MIB
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Saved, "verify")
        await host.start()
        listed = await host.call("list")
    assert len(listed) == on_disk // 4096
    assert (await host.fate_of(first), await host.value_of(listed[0]["id"], "kept")) == ("storage", "yes")
