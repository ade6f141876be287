"""What makes a claim quick must also be true. Nothing here is timed."""

import threading
import time
from pathlib import Path

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import value_of
from tests.support.service import call, service_of, settle
from vmpool.guests.burst_gate import BurstGate
from vmpool.host import process
from vmpool.runtimes.firecracker import api
from vmpool.service.lifecycle import manager
from vmpool.service.store import Store


@pytest.mark.lab
@pytest.mark.slow
async def test_a_claim_and_its_cell_call_no_runtime_and_start_no_process_or_thread(make_daemon, monkeypatch):
    used = []

    def spy_on(owner, name):
        real = getattr(owner, name)

        def spy(*arguments, **options):
            used.append(name)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, spy)

    async with service_of(make_daemon()) as service:
        await settle(service)
        spy_on(api, "send_all")
        spy_on(process, "spawn")
        spy_on(threading.Thread, "start")
        with monkeypatch.context() as patch:
            # The refill that follows is not part of the claim.
            patch.setattr(BurstGate, "due_in_s", lambda _: 0.01)
            created = await call(service, "create")
            cell = await call(service, "run_code", sandbox=created["id"], code="6 * 7")
        assert (cell["value"], used) == ("42", [])
        await settle(service)
        assert "spawn" in used, "The refill starts a process, so the spies must see one."


@pytest.mark.slow
async def test_a_one_shot_call_stores_its_lease_only_once_it_streams_or_lasts(make_daemon, monkeypatch):
    daemon, stored = make_daemon(), []
    monkeypatch.setattr(Store, "save_lease", lambda _, lease: stored.append(lease.id))
    async with service_of(daemon) as service:
        with monkeypatch.context() as patch:
            patch.setattr(manager, "_QUICK_CALL_S", 600)
            await call(service, "run_code", code="print(1)")
            assert stored == []
            await call(service, "run_code", code="print(1)", stream=True)
            assert len(stored) == 1
        await call(service, "run_code", code="import time; time.sleep(0.1)")
        assert len(stored) == 2
    starts, ends = daemon.audit("start"), daemon.audit("end", why="it was made for one call")
    assert [record["sandbox"] for record in starts[1:]] == stored
    assert (ends[0]["sandbox"], ends[0]["seq"] > starts[0]["seq"]) == (starts[0]["sandbox"], True)


@pytest.mark.slow
def test_the_data_template_has_its_libraries_loaded_and_freshly_seeded(make_daemon):
    with make_daemon({"default": {"template": "data"}}).start().client() as client:
        loaded = "import sys; {'numpy', 'pandas', 'matplotlib.pyplot'} <= sys.modules.keys(), 'pd' in dir()"
        assert value_of(client, loaded) == "(True, False)"
        assert len({value_of(client, "import numpy; numpy.random.rand()") for _ in range(3)}) == 3
        assert len(client.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2]);").displays) == 1


@pytest.mark.gvisor
@pytest.mark.slow
def test_a_runtime_that_spins_is_suspended_only_while_no_user_work_runs(make_daemon):
    def suspended(record):
        return Path(f"/proc/{record['pid']}/stat").read_text().rpartition(")")[2].split()[0] == "T"

    work = [
        ("bash", "sleep 600 &"),
        ("python", "import threading, time; threading.Thread(target=time.sleep, args=[600]).start()"),
        ("python", "import signal; signal.signal(signal.SIGALRM, print); signal.alarm(600)"),
        ("javascript", "setTimeout(console.log, 600_000); 0"),
    ]
    daemon = make_daemon().start()
    with daemon.client() as client:
        idle, *busy = (client.create() for _ in range(1 + len(work)))
        idle_record, *records = map(daemon.record_of, (idle, *busy))
        idle.run_code("kept = 42")
        for box, (language, code) in zip(busy, work, strict=True):
            value_of(box, code, language)
        spins = idle_record["spins"]
        never_suspended = records if spins else [idle_record, *records]
        # Long enough for the daemon to have looked at each of them twice.
        for _ in range(55):
            assert not any(map(suspended, never_suspended))
            time.sleep(0.1)
        for _ in range(2):
            assert value_of(idle, "kept") == "42"
            if spins:
                wait_until(lambda: suspended(idle_record))
        daemon.crash()
        daemon.start()
        assert value_of(idle, "kept") == "42"
