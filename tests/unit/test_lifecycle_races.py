"""Calls that meet a change of state, against the real service on the fake runtime."""

import asyncio

import pytest

from tests.support.fake_host import ADMIN, OWNER
from vmpool import HostError, SandboxGone, deadlines
from vmpool.agent.call_id import CallId
from vmpool.service.api.context import Context
from vmpool.service.sandboxes.sandbox import Cause

NO_DISK = HostError("The disk failed.")


async def freeze(host, sandbox_id):
    host.world.saves.error = NO_DISK
    assert await host.call("quarantine", ADMIN, sandboxes=[sandbox_id]) == {sandbox_id: str(NO_DISK)}


async def is_kept_as_evidence(host, sandbox_id):
    return bool((await host.call("get", ADMIN, sandbox=sandbox_id))["quarantine"])


async def test_a_restart_keeps_a_quarantined_sandbox_whose_agent_does_not_answer(host):
    box = await host.create()
    await host.value_of(box, "proof=kept")
    agent = host.agent_of(box)
    await freeze(host, box)
    agent.is_silent = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deadlines, "RUNTIME_CALL_S", 0.1)
        host.world.saves.error = None
        await host.restart()
    assert await is_kept_as_evidence(host, box)
    assert host.machine_of(box).suspended
    agent.is_silent = False
    await host.call("resume", ADMIN, sandbox=box)
    assert await host.value_of(box, "proof") == "kept"


async def test_only_its_machines_death_ends_a_frozen_sandbox_without_an_admin(host):
    box = await host.create(max_lifetime_s=1000)
    sandbox = host.sandboxes.by_id[box]
    await freeze(host, box)
    for reason in ("idle", "lifetime", "rule", "killed", "unresponsive"):
        host.service.manager.end(sandbox, Cause(reason, "it is so"))
    assert await is_kept_as_evidence(host, box)
    host.crash(host.machine_of(box))
    await host.until(lambda: not sandbox.resident)
    with pytest.raises(SandboxGone, match="killed by signal 9"):
        await host.call("get", ADMIN, sandbox=box)


async def test_an_admins_resume_does_not_lose_a_frozen_sandbox_whose_agent_does_not_answer(host):
    box = await host.create()
    await freeze(host, box)
    host.agent_of(box).is_silent = True
    host.patches.setattr(deadlines, "RUNTIME_CALL_S", 0.1)
    with pytest.raises(HostError, match="stays frozen"):
        await host.call("resume", ADMIN, sandbox=box)
    assert await is_kept_as_evidence(host, box)


async def test_a_stop_that_is_to_pause_everything_does_not_drop_a_frozen_sandbox(host):
    box = await host.create()
    await freeze(host, box)
    with pytest.raises(HostError, match=f"was not stopped.*{box}"):
        await host.call("stop", ADMIN, pause=True)
    host.world.saves.error = None
    await host.call("stop", ADMIN, pause=True)
    assert (await host.call("get", ADMIN, sandbox=box))["paused"]


async def test_a_one_shot_that_is_quarantined_just_after_its_reply_is_kept(host):
    after_reply = []
    context = Context(OWNER, lambda *_: None, CallId.new(), "test", after_reply=after_reply.append)
    await host.api.call(context, "run_code", {"code": "proof=kept"})
    (sandbox,) = host.sandboxes
    await host.service.manager.cut_network(sandbox, "of a rule", quarantine=True)
    for work in after_reply:
        work()
    assert await is_kept_as_evidence(host, sandbox.id)


async def test_a_release_records_no_gap_in_the_monitoring(start_host):
    host = await start_host(monitor={"enabled": True})
    box = await host.create()
    await freeze(host, box)
    await host.call("resume", ADMIN, sandbox=box)
    assert (len(host.audit("quarantine")), host.audit("gap")) == (1, [])


async def test_a_network_is_cut_even_when_that_cannot_be_stored(host):
    def fail(_):
        raise NO_DISK

    box = await host.create()
    await host.at_rest()
    host.agent_of(box).egress.send(b"traffic")
    await host.until(lambda: box in host.gateway_allows)
    host.patches.setattr(host.store, "save_lease", fail)
    await host.service.manager.cut_network(host.sandboxes.by_id[box], "of a rule")
    assert host.gateway_allows[box] == []


async def test_a_quarantine_that_comes_during_a_pause_is_in_its_manifest(host):
    box = await host.create()
    saved, write_manifest = host.service.local.saved, host.service.local.saved.write_manifest

    async def write_and_quarantine(*arguments):
        written = await write_manifest(*arguments)
        await host.service.manager.cut_network(host.sandboxes.by_id[box], "of a rule", quarantine=True)
        return written

    host.patches.setattr(saved, "write_manifest", write_and_quarantine)
    await host.call("pause", sandbox=box)
    await host.restart()
    assert await is_kept_as_evidence(host, box)


async def test_a_sandbox_whose_time_runs_out_during_a_pause_is_paused(host):
    box = await host.create(term_s=1000)
    sandbox = host.sandboxes.by_id[box]
    host.world.saves.is_closed = True
    pausing = host.begin("term.set", sandbox=box, term_s=0), host.begin("pause", sandbox=box)
    await host.until(lambda: host.world.saves.held and host.service.manager.tasks)
    host.world.saves.open()
    await asyncio.gather(*pausing, host.service.manager.tasks.wait())
    assert sandbox.is_paused


@pytest.mark.parametrize("how", ["create", "tie"])
async def test_a_tied_sandbox_does_not_idle_out_after_a_pause_and_a_resume(host, how):
    box = await host.create(idle_timeout_s=0.05, tied=how == "create")
    tie = host.begin("tie", sandbox=box) if how == "tie" else asyncio.Future()
    await asyncio.sleep(0)
    await host.call("pause", sandbox=box)
    await host.call("resume", sandbox=box)
    await asyncio.sleep(0.2)
    assert (await host.call("get", sandbox=box))["paused"] is False
    tie.cancel()


async def test_a_network_that_is_cut_during_a_resume_is_cut_in_the_gateway(host):
    box = await host.create()
    await host.call("pause", sandbox=box)
    host.world.restores.is_closed = host.world.saves.is_closed = True
    resuming = host.begin("resume", sandbox=box)
    await host.until(lambda: host.world.restores.held)
    # A slow save comes next in line, and meanwhile the guest uses its network.
    saving = host.begin("snapshot", sandbox=box, name="slow")
    await host.at_rest()
    cutting = asyncio.create_task(host.service.manager.cut_network(host.sandboxes.by_id[box], "of a rule"))
    await host.at_rest()
    host.world.restores.open()
    await host.until(lambda: host.world.saves.held)
    host.agent_of(box).egress.send(b"traffic")
    await host.until(lambda: box in host.gateway_allows)
    during_the_save = host.gateway_allows[box]
    host.world.saves.open()
    await asyncio.gather(resuming, saving, cutting)
    assert (during_the_save, host.gateway_allows[box]) == ([], [])


async def test_a_deadline_that_is_set_during_a_pause_is_refused_and_not_lost(host):
    box = await host.create(term_s=1000)
    host.world.saves.is_closed = True
    pausing = host.begin("pause", sandbox=box)
    await host.until(lambda: host.world.saves.held)
    host.world.saves.open()
    # By now the manifest is being written, with the old deadline.
    await host.until(lambda: any(host.home.glob("saved/*/memory")) or pausing.done())
    with pytest.raises(SandboxGone, match="is paused"):
        await host.call("term.set", sandbox=box, term_s=5000)
    await pausing


async def test_the_daemon_takes_claims_after_two_overlapping_stops_have_failed(host):
    await host.create()
    host.world.saves.is_closed = True
    stops = [host.begin("stop", ADMIN, pause=True) for _ in range(2)]
    for stop in stops:
        await host.until(lambda: host.world.saves.held)
        host.world.saves.let_through(error=NO_DISK)
        with pytest.raises(HostError, match="was not stopped"):
            await stop
    assert await host.create()


async def test_a_fork_that_meets_a_pause_gives_its_copies(host):
    box = await host.create()
    await host.value_of(box, "kept=yes")
    forking, pausing = host.begin("fork", sandbox=box), host.begin("pause", sandbox=box)
    (child,), _ = await asyncio.gather(forking, pausing)
    assert await host.value_of(child["id"], "kept") == "yes"
