"""Tenants' quotas, their shares of a full host, and the host's own memory and disk."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.daemon import limit_cpu, settings_for, wait_until
from tests.support.guest import value_of
from vmpool import AtCapacity, CallInterrupted, NotAllowed
from vmpool.host import cgroups
from vmpool.host.cgroups import Cgroup, Limits


def refusal_of(attempt):
    with pytest.raises(AtCapacity) as refused:
        attempt()
    assert refused.value.retry_after_s > 0
    return refused.value


def test_each_tenant_is_held_to_its_quota_whichever_way_it_asks(make_daemon, runtime):
    tenants = {"small": {"max_sandboxes": 5, "max_memory_mib": 600, "max_stored_mib": 1}}
    daemon = make_daemon(quota={"max_sandboxes": 2}, tenants=tenants).start()
    with daemon.client(daemon.token("--tenant", "usual")) as usual:
        paused, first = usual.create(), usual.create()
        first.snapshot("base")
        paused.pause()
        second = usual.create()
        for attempt in (
            usual.create,
            lambda: usual.run_code("1"),
            lambda: usual.create(snapshot="base"),
            first.fork,
            paused.resume,
        ):
            assert "quota of 2 running sandboxes" in str(refusal_of(attempt))
        second.kill()
        assert refusal_of(lambda: first.fork(2)).reason == "quota"
        paused.resume()
        with daemon.client(daemon.token("--tenant", "small")) as small:
            box = small.create()
            assert "600 MiB of memory" in str(refusal_of(small.create))
            with pytest.raises(NotAllowed, match="max_stored_mib"):
                box.pause()
            assert small.status()["quota"]["max_sandboxes"] == 5
        assert daemon.reconfigure(settings_for(runtime)).returncode == 0
        assert value_of(usual, "1") == "1"


def test_a_tenant_past_its_rate_is_told_how_long_to_wait(make_daemon):
    daemon = make_daemon(tenants={"eager": {"requests_per_s": 0.5}}).start()
    first, second = (daemon.client(daemon.token("--tenant", "eager")) for _ in range(2))
    with first, second, daemon.client(daemon.token()) as other:
        first.status()
        refusal = refusal_of(second.status)
        assert (refusal.reason, refusal.retry_after_s <= 2.01) == ("rate", True)
        assert all(other.status() for _ in range(20))
        time.sleep(refusal.retry_after_s)
        assert second.status()


def test_on_a_full_host_a_freed_place_goes_to_the_tenant_that_holds_fewer(make_daemon):
    daemon = make_daemon(limits={"max_sandboxes": 4}).start()
    with daemon.client(daemon.token()) as greedy, daemon.client(daemon.token()) as modest:
        boxes = [greedy.create() for _ in range(4)]
        # An idle one would be paused to make room.
        for box in boxes:
            box.start("while :; do :; done")
        for _ in range(2):
            assert refusal_of(modest.create).reason == "host_full"
            boxes.pop().kill()
            assert refusal_of(greedy.create).reason == "fair_share"
            modest.create()
        refusal_of(modest.create)
        assert refusal_of(greedy.create).reason == "host_full"


def test_a_job_that_a_crowded_host_gives_little_cpu_is_still_busy(make_daemon):
    daemon = make_daemon(limits={"max_sandboxes": 2}).start()
    with daemon.client(daemon.token()) as greedy, daemon.client(daemon.token()) as modest:
        boxes = [greedy.create() for _ in range(2)]
        for box in boxes:
            box.start("while :; do :; done")
            limit_cpu(daemon.record_of(box), 0.03)
        assert refusal_of(modest.create).reason == "host_full"
        for box in boxes:
            limit_cpu(daemon.record_of(box), 1)


def test_a_disk_that_is_nearly_full_refuses_new_sandboxes(make_daemon, runtime):
    daemon = make_daemon().start()
    free_mib = shutil.disk_usage(daemon.home).free >> 20
    daemon.reconfigure(settings_for(runtime, limits={"reserve_disk_mib": 2 * free_mib}))
    with daemon.client() as client:
        assert refusal_of(client.create).reason == "host_disk"


@pytest.fixture
def small_host():
    """A cgroup with 2 GiB, which a daemon takes for the host's size."""
    group = Cgroup.named(f"vmpool-test-{os.getpid()}")
    group.create(Limits(2048, os.cpu_count(), 10_000))
    yield group
    group.remove()


def oom_kills():
    return Path("/proc/vmstat").read_text().partition("oom_kill ")[2].split()[0]


def test_overload_is_refused_or_relieved_and_never_reaches_the_oom_killer(small_host, make_daemon):
    daemon = make_daemon({"default": {"disk_mib": 1024}}, limits={"reserve_memory_mib": 500})
    daemon.env["VMPOOL_CGROUP"] = "/" * (cgroups.version() == 2) + small_host.name
    kills = oom_kills()
    with daemon.start().client() as client, ThreadPoolExecutor(8) as threads:
        assert client.status()["host"]["memory_mib"] == 2048
        attempts = [threads.submit(client.create) for _ in range(8)]
        boxes = [attempt.result() for attempt in attempts if not attempt.exception()]
        refusals = {attempt.exception().reason for attempt in attempts if attempt.exception()}
        assert (len(boxes), refusals) == (3, {"host_memory"})
        for box in boxes:
            value_of(box, "held = b'm' * (300 << 20)")
        # Under gVisor a disk is memory too, which is counted only once it has been written.
        with suppress(CallInterrupted):
            boxes[0].run_command("head -c 1000M /dev/zero >large")
        wait_until(lambda: any(box.paused for box in client.list()))
        boxes[0].kill()
        # Linux frees that one's disk a little later, and there must be room to resume the others.
        running = sum(not box.paused for box in client.list())
        wait_until(lambda: client.status()["host"]["free_memory_mib"] > 1600 - 400 * running)
        assert [value_of(box, "len(held) >> 20") for box in boxes[1:]] == ["300", "300"]
    assert oom_kills() == kills
