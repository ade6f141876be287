"""Pools, leases, and the daemon's own life."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import leftovers, wait_until
from tests.support.guest import output_of, value_of
from vmpool import AsyncClient, AtCapacity, BadRequest, CallLost, DaemonUnavailable, SandboxGone
from vmpool.deadlines import SCALE


def reason_for_refusing(box):
    with pytest.raises(SandboxGone) as gone:
        box.run_code("1")
    return gone.value.reason


def test_a_sandbox_is_found_again_until_it_is_killed(daemon, client):
    box = client.create(labels={"job": "é"})
    machine = daemon.record_of(box)["id"]
    box.run_code("x = 1")
    assert value_of(client.get(box.id), "x") == "1"
    assert [(found.id, found.labels) for found in client.list()] == [(box.id, {"job": "é"})]
    box.kill()
    assert leftovers(daemon.home, [machine]) == []
    box.kill()
    assert (reason_for_refusing(box), client.list()) == ("killed", [])
    with pytest.raises(BadRequest, match="Use one of: default, sudo"):
        client.create("nowhere")


@pytest.mark.slow
def test_a_running_call_is_not_idle_and_a_later_one_is_told_of_an_unused_sandboxs_expiry(client):
    with client.create(idle_timeout_s=0.5 * SCALE) as box:
        unused = client.create(idle_timeout_s=0.5 * SCALE)
        assert output_of(box, f"sleep 600 & sleep {SCALE}; echo done") == "done\n"
        wait_until(lambda: [found.paused for found in client.list()] == [True])
    assert reason_for_refusing(unused) == "idle"


def test_the_lifetime_ends_a_running_call_unless_it_is_extended(client):
    with pytest.raises(SandboxGone, match="end of its lifetime") as gone:
        client.create(max_lifetime_s=0.5).run_command("sleep 600", timeout_s=3600)
    assert gone.value.reason == "lifetime"
    with client.create(max_lifetime_s=0.5 * SCALE, idle_timeout_s=0.5 * SCALE) as box:
        box.extend(600)
        time.sleep(0.7 * SCALE)
        assert value_of(box, "1") == "1"


async def test_kills_that_race_with_a_run_leave_the_sandbox_gone(daemon):
    async with AsyncClient(daemon.url) as client:
        for turn in range(6):
            box = await client.create()
            run = asyncio.create_task(box.run_code("6 * 7"))
            await asyncio.sleep(turn * 0.0004)
            await asyncio.gather(box.kill(), box.kill())
            (outcome,) = await asyncio.gather(run, return_exceptions=True)
            assert outcome.reason == "killed" if isinstance(outcome, SandboxGone) else outcome.value == "42"
        assert await client.list() == []


@pytest.mark.lab
def test_a_machine_that_dies_fails_its_call_and_a_dead_ready_clone_is_replaced(daemon, client):
    box = client.create()
    pid = daemon.record_of(box)["pid"]
    with pytest.raises(SandboxGone) as gone:
        box.run_command("echo begun; sleep 600", on_output=lambda *_: os.kill(pid, signal.SIGKILL))
    assert gone.value.reason == "crashed"
    wait_until(lambda: all(daemon.pool(name)["settled"] for name in ("default", "sudo")))
    dead = daemon.records()
    for record in dead:
        os.kill(record["pid"], signal.SIGKILL)
    wait_until(lambda: not daemon.machines() & {record["id"] for record in dead} and daemon.pool()["ready"])
    assert value_of(client, "6 * 7") == value_of(client, "6 * 7", pool="sudo") == "42"


@pytest.mark.slow
def test_a_pool_grows_with_demand_and_refuses_past_its_limits(make_daemon):
    daemon = make_daemon({"default": {"max_ready": 3}}, limits={"max_sandboxes": 6}).start()
    assert daemon.pool()["ready"] == 1
    with daemon.client() as client, ThreadPoolExecutor(6) as threads:
        boxes = list(threads.map(lambda _: client.create(), range(6)))
        with pytest.raises(AtCapacity, match="max_sandboxes") as refused:
            client.create()
        assert refused.value.retry_after_s > 0
        wait_until(lambda: daemon.pool()["ready"] > 1)
        boxes[0].kill()
        assert value_of(client, "6 * 7") == "42"


@pytest.mark.slow
async def test_callers_past_the_queue_are_refused_and_the_others_are_served(make_daemon):
    daemon = make_daemon({"default": {"min_ready": 0, "max_ready": 0}}, limits={"max_waiting": 2}).start()
    async with AsyncClient(daemon.url) as client:
        calls = [asyncio.create_task(client.run_code("6 * 7")) for _ in range(3)]
        (refused,), waiting = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        assert "at capacity: 2 callers are waiting" in str(refused.exception())
        assert [(await call).value for call in waiting] == ["42", "42"]


@pytest.mark.lab
@pytest.mark.slow
def test_after_a_crash_claimed_sandboxes_are_adopted_and_the_rest_is_removed(make_daemon):
    daemon = make_daemon({"default": {"min_ready": 0, "max_ready": 0}}).start()
    with daemon.client(reconnect_s=0) as client, ThreadPoolExecutor(2) as threads:
        *boxes, dying = [client.create(env={"N": str(number)}) for number in range(5 if SCALE == 1 else 3)]
        for box in boxes:
            box.run_code("import os; kept = os.environ['N']")
        kept, dying_pid = {daemon.record_of(box)["id"] for box in boxes}, daemon.record_of(dying)["pid"]
        job = boxes[0].start("echo before; until [ -e go ]; do sleep 0.05; done; echo after")
        # This call's output is in full flow when the daemon dies, so its channel breaks off within a frame.
        flowing = []
        flood = threads.submit(
            boxes[1].run_command,
            "head -c 2G /dev/zero",
            max_output_bytes=0,
            on_output=lambda *_: flowing.append(1),
        )
        wait_until(lambda: flowing)
        starting = threads.submit(lambda: [client.run_code("1") for _ in range(1000)])
        wait_until(lambda: daemon.pool()["starting"])
        daemon.crash()
        before = daemon.machines()
        assert isinstance(starting.exception(), DaemonUnavailable)
        assert isinstance(flood.exception(), CallLost)
        os.kill(dying_pid, signal.SIGKILL)
        daemon.start()
        # A call in a fresh sandbox may have got its clone just before the crash.
        others = {box.id for box in client.list()} ^ {box.id for box in boxes}
        assert len(others) == len((daemon.machines() & before) ^ kept) <= 1
        for number, box in enumerate(boxes):
            assert value_of(box, "kept") == f"'{number}'"
            assert output_of(box, "echo $N") == f"{number}\n"
        assert reason_for_refusing(dying) == "lost"
        boxes[0].write_file("go", "")
        assert job.wait().stdout == "before\nafter\n"


@pytest.mark.slow
def test_a_stop_tells_running_calls_why_and_leaves_nothing(make_daemon):
    daemon = make_daemon().start()
    with daemon.client() as client, pytest.raises(SandboxGone) as gone:
        client.run_code("print('begun'); import time; time.sleep(600)", on_output=lambda *_: daemon.stop())
    assert gone.value.reason == "daemon_stopped"


def test_a_second_daemon_on_the_same_state_is_refused(daemon, box):
    second = daemon.cli("serve")
    assert second.returncode == 1
    assert "Another vmpool is using" in second.stderr
    assert value_of(box, "6 * 7") == "42"
