"""A batch's order, its pace, its transports, and hosts that are full, busy or failing."""

import asyncio
import itertools
import os
import queue
import signal
import time

import pytest

from tests.support.batches import in_turn, printed, program
from tests.support.daemon import limit_cpu, wait_until
from vmpool import AsyncClient, BadRequest, NotAllowed, SandboxGone

SLEEP = "import time; time.sleep({}); print({})"


def test_results_come_in_the_order_of_the_programs(client):
    programs = [SLEEP.format(0.5 * (number == 0), number) for number in range(6)]
    assert printed(list(client.run_batch(programs, isolation="process", concurrency=2))) == [*"012345"]


async def test_a_slow_program_does_not_hold_up_those_after_it(daemon):
    all_were_taken = asyncio.Event()

    async def programs():
        yield program(SLEEP.format(1000, 0), timeout_s=2000)
        for _ in range(20):
            yield "1"
        all_were_taken.set()

    async with AsyncClient(daemon.url) as client:
        first = asyncio.ensure_future(anext(client.run_batch(programs(), isolation="process", concurrency=2)))
        await all_were_taken.wait()
        assert first.cancel()
        await asyncio.wait([first])


def test_an_endless_iterable_is_read_only_as_far_as_needed(client):
    numbers = itertools.count()
    results = client.run_batch((f"print({number})" for number in numbers), isolation="process", concurrency=1)
    assert printed([next(results), next(results)]) == ["0", "1"]
    time.sleep(0.5)
    results.close()
    assert next(numbers) <= 6


def test_the_next_program_may_depend_on_the_last_result(client):
    programs = queue.Queue()
    programs.put("print(1)")
    for done in client.run_batch(iter(programs.get, None), isolation="process"):
        programs.put(f"print({done.stdout} * 2)" if int(done.stdout) < 8 else None)
    assert done.stdout == "8\n"


def test_an_error_of_the_iterable_comes_after_the_results_before_it(client):
    def programs():
        yield "print(1)"
        raise KeyError("mine")

    results = client.run_batch(programs())
    assert next(results).stdout == "1\n"
    with pytest.raises(KeyError, match="mine"):
        next(results)


def test_a_fault_of_the_whole_batch_is_raised_once(daemon, client, box):
    for words, options in {
        "no pool": {"pool": "absent"},
        "isolation": {"isolation": "thread"},
        "concurrency": {"concurrency": 0},
        "labels": {"labels": {"a": 1}},
    }.items():
        with pytest.raises(BadRequest, match=words):
            list(client.run_batch(["1"], **options))
    with pytest.raises(BadRequest, match="also for a single one"):
        client.run_batch("print(1)")
    assert list(client.run_batch([])) == []
    with daemon.client(client.create_token(sandbox=box.id)) as narrow, pytest.raises(NotAllowed):
        list(narrow.run_batch(["1"]))


@pytest.mark.parametrize("isolation", ["sandbox", "process"])
async def test_an_asynchronous_batch_runs_over_http(daemon, isolation):
    async def programs():
        for number in range(3):
            yield f"print({number})"

    async with AsyncClient(daemon.http(), daemon.token()) as remote:
        results = [done async for done in remote.run_batch(programs(), isolation=isolation)]
    assert printed(results) == ["0", "1", "2"]


@pytest.mark.parametrize("isolation", ["sandbox", "process"])
def test_time_in_a_queue_does_not_count_and_a_full_host_is_waited_out(make_daemon, isolation):
    daemon = make_daemon(limits={"max_sandboxes": 1}).start()
    with daemon.client() as client:
        programs = [program(SLEEP.format(0.5, number), timeout_s=1.5) for number in range(5)]
        assert printed(list(client.run_batch(programs, isolation=isolation, concurrency=5))) == [*"01234"]


def only_machine(daemon, client):
    (box,) = client.list()
    (start,) = wait_until(lambda: daemon.audit("start", sandbox=box.id))
    return daemon.records(start["machine"])[0]


def test_a_verdict_is_the_same_when_the_host_gives_a_tenth_of_the_cpu(make_daemon):
    daemon = make_daemon().start()
    spins = "import time\nend = time.monotonic() + 3\nwhile time.monotonic() < end: pass"
    with daemon.client() as client:
        programs = queue.Queue()
        results = client.run_batch(iter(programs.get, None), isolation="process", concurrency=1)
        programs.put("1")
        next(results)
        limit_cpu(only_machine(daemon, client), 0.1)
        for entry in (program(spins, timeout_s=1.5), program("while True: pass", timeout_s=0.2), None):
            programs.put(entry)
        slowed, endless = results
    assert slowed.exit_code == 0 and slowed.usage.wall_s > 3
    assert endless.timed_out


def test_a_sandbox_that_dies_costs_only_the_program_that_was_running(make_daemon):
    daemon = make_daemon().start()
    with daemon.client() as client:

        def programs():
            yield "print(1)"
            wait_until(lambda: daemon.audit("result", method="run_program"))
            os.kill(only_machine(daemon, client)["pid"], signal.SIGKILL)
            wait_until(lambda: not client.list())
            yield "print(2)"
            yield program(SLEEP.format(1000, 3))
            wait_until(lambda: len(daemon.audit("call", method="run_program")) == 4)
            os.kill(only_machine(daemon, client)["pid"], signal.SIGKILL)
            yield "print(4)"

        first, second, lost, last = client.run_batch(programs(), isolation="process", concurrency=1)
    assert printed([first, second, last]) == ["1", "2", "4"]
    assert isinstance(lost.failure, SandboxGone) and (lost.failure.reason, lost.exit_code) == (
        "crashed",
        None,
    )


@pytest.mark.parametrize("isolation", ["sandbox", "process"])
def test_a_program_that_runs_during_a_restart_gets_its_verdict(make_daemon, isolation):
    daemon = make_daemon().start()

    def programs():
        yield program(SLEEP.format(4, 1))
        wait_until(lambda: daemon.audit("start"))
        time.sleep(1)
        daemon.leave()
        daemon.start()
        yield "print(2)"

    with daemon.client() as client:
        assert printed(list(client.run_batch(programs(), isolation=isolation, concurrency=1))) == ["1", "2"]
        wait_until(lambda: not client.list())


def test_a_batch_outlasts_the_lifetime_of_its_sandboxes(make_daemon):
    daemon = make_daemon(limits={"max_lifetime_s": 8}).start()
    with daemon.client() as client:
        results = in_turn(client, *[program(SLEEP.format(1, 1), timeout_s=2)] * 9)
    assert printed(results) == ["1"] * 9 and len(daemon.audit("start")) > 1
