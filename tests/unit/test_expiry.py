"""What happens when a sandbox's time runs out, its client vanishes, or the daemon stops."""

import asyncio
import time

import pytest

from tests.support.fake_host import ADMIN, OWNER
from vmpool import BadRequest, HostError, SandboxGone
from vmpool.audit.log import AuditLog
from vmpool.runtimes.machine import Machine
from vmpool.service.caller import Caller

IDLE_S, DAY_S = 900, 86400
NO_DISK = HostError("The disk failed.")


async def test_a_used_sandbox_that_goes_idle_is_paused_and_an_unused_one_ends(host):
    used, unused = await host.create_used(), await host.create()
    await host.let_time_pass(IDLE_S - 60)
    assert (await host.fate_of(used), await host.fate_of(unused)) == ("running", "running")
    await host.let_time_pass(60)
    assert (await host.fate_of(used), await host.fate_of(unused)) == ("paused", "idle")
    await host.let_time_pass(400 * DAY_S)
    assert await host.value_of(used, "kept") == "yes"
    assert [(record["sandbox"], record["why"]) for record in host.audit("pause")] == [(used, "idle")]


async def test_the_pools_lifetime_pauses_and_only_the_owner_begins_a_new_one(host):
    box = await host.create_used()
    for _ in range(2):
        with host.sandboxes.by_id[box].held():
            await host.let_time_pass(DAY_S)
        with pytest.raises(SandboxGone, match="Only its owner"):
            await host.call("run_code", Caller(OWNER.tenant, sandbox=box), sandbox=box, code="kept")
        assert await host.value_of(box, "kept") == "yes"
    assert [record["why"] for record in host.audit("pause")] == ["lifetime"] * 2


@pytest.mark.parametrize(
    ("pool", "asked", "fates"),
    [
        ({}, {"max_lifetime_s": 500}, ["lifetime", "lifetime"]),
        ({}, {"max_lifetime_s": 1500}, ["paused", "lifetime"]),
        ({}, {"term_s": 1500}, ["running", "lifetime"]),
        ({"on_idle": "kill"}, {}, ["idle", "idle"]),
    ],
)
async def test_a_limit_that_somebody_chose_still_ends_a_sandbox(start_host, pool, asked, fates):
    host = await start_host({"default": pool})
    box = await host.create_used(**asked)
    for fate in fates:
        await host.let_time_pass(1000)
        assert await host.fate_of(box) == fate


async def test_a_sandbox_is_not_idle_while_it_uses_the_cpu(host):
    box = await host.create_used()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Machine, "usage", lambda _: (0, time.monotonic()))
        await host.let_time_pass(IDLE_S)
    assert await host.fate_of(box) == "running"
    await host.let_time_pass(IDLE_S)
    assert await host.fate_of(box) == "paused"


@pytest.mark.parametrize("asked", [{}, {"term_s": 300}])
async def test_what_a_user_paused_goes_back_to_paused_after_a_look(start_host, asked):
    host = await start_host({"default": {"on_idle": "kill"}})
    box = await host.create_used(**asked)
    await host.call("pause", sandbox=box)
    await host.service.manager.use(Caller(OWNER.tenant, sandbox=box), box)
    await host.let_time_pass(IDLE_S)
    assert await host.call("kill", sandbox=box, spare_paused=True) is False
    assert await host.value_of(box, "kept") == "yes"


async def test_a_time_out_that_pauses_goes_on_pausing_past_the_lifetime(host):
    box = await host.create_used(term_s=DAY_S * 0.6, pauses_at_deadline=True)
    for _ in range(3):
        await host.let_time_pass(DAY_S * 0.6)
        assert (await host.call("connect", sandbox=box, term_s=DAY_S * 0.6))["resumed"]
    assert await host.value_of(box, "kept") == "yes"


async def test_a_time_out_past_the_lifetime_is_cut_short_and_an_extension_is_refused(host):
    box = await host.create(term_s=300)
    await host.call("term.set", sandbox=box, term_s=86400)
    shown = await host.call("get", sandbox=box)
    assert shown["expires_at"] == pytest.approx(shown["created_at"] + 86400, abs=0.1)
    with pytest.raises(BadRequest, match="max_lifetime_s"):
        await host.call("extend", sandbox=box, seconds=86400)


async def test_clocks_stand_still_while_the_audit_log_refuses_work(host):
    box, looks = await host.create_used(max_lifetime_s=500), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AuditLog, "refuses", property(lambda _: not looks.append(1)))
        await host.until(lambda: len(looks) > 2)
        host.skip_time(1000)
        await host.until(lambda: len(looks) > 6)
    await host.until(lambda: box not in host.sandboxes.by_id or host.sandboxes.by_id[box].lease.paused_s)
    assert await host.value_of(box, "kept") == "yes"
    await host.let_time_pass(510)
    assert await host.fate_of(box) == "lifetime"


async def test_the_next_result_tells_of_a_pause_that_failed(host):
    box = await host.create_used()
    host.world.saves.error = NO_DISK
    await host.let_time_pass(IDLE_S)
    result = await host.call("run_code", sandbox=box, code="kept")
    assert result["value"] == "yes"
    assert "tried to pause this sandbox, and could not. The disk failed." in result["notes"][0]


@pytest.mark.parametrize(("is_used", "fate"), [(True, "paused"), (False, "killed")])
async def test_a_vanished_clients_sandbox_is_paused_if_it_was_used(host, is_used, fate):
    box, on_leaving = await (host.create_used if is_used else host.create)(), []
    tie = host.begin("tie", on_leaving=on_leaving, sandbox=box)
    await host.until(lambda: on_leaving)
    tie.cancel()
    await asyncio.wait([tie])
    on_leaving[0]()
    await host.until(lambda: not host.sandboxes.resident)
    assert await host.fate_of(box) == fate


@pytest.mark.parametrize(("discards", "fate"), [(False, "paused"), (True, "daemon_stopped")])
async def test_a_stop_pauses_unless_it_is_to_discard(host, discards, fate):
    box, paused = await host.create_used(), await host.create_used()
    await host.call("pause", sandbox=paused)
    await host.stop(discards=discards)
    assert host.machines() == set()
    await host.start()
    assert (await host.fate_of(box), await host.value_of(paused, "kept")) == (fate, "yes")


async def test_a_stop_leaves_what_it_cannot_save_to_the_next_daemon(host):
    box = await host.create_used()
    host.world.saves.error = NO_DISK
    await host.stop()
    await host.start()
    assert await host.value_of(box, "kept") == "yes"


async def test_a_time_out_runs_on_through_a_stop(host):
    box = await host.create_used(term_s=300)
    await host.call("stop", ADMIN, pause=True)
    await host.stop()
    await host.start()
    assert await host.fate_of(box) == "paused"
    await host.let_time_pass(300)
    assert await host.fate_of(box) == "lifetime"
