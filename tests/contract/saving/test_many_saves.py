"""Saves at once take turns, and leave the host its reserve."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import settings_for
from tests.support.guest import value_of
from tests.support.saved import furnish, has_its_state
from vmpool import AtCapacity, HostError
from vmpool.deadlines import SCALE
from vmpool.service.lifecycle.save_queue import saves_per_tenant

pytestmark = pytest.mark.slow

LAZY = {"default": {"min_ready": 0, "max_ready": 0}}


def test_ten_sandboxes_are_paused_at_once_and_all_resume(daemon, client):
    boxes = [client.create() for _ in range(10)]
    try:
        for number, box in enumerate(boxes):
            value_of(box, f"number = {number}")
        with ThreadPoolExecutor(10) as threads:
            pauses, most_at_once = [threads.submit(box.pause) for box in boxes], 0
            while not all(pause.done() for pause in pauses):
                most_at_once = max(most_at_once, len(list(daemon.home.glob("saved/transient-*"))))
                time.sleep(0.02 * SCALE)
            assert [pause.exception() for pause in pauses] == [None] * 10
            assert 0 < most_at_once <= saves_per_tenant()
            assert all(client.get(box.id).paused for box in boxes)
            numbers = threads.map(lambda box: value_of(box, "number"), boxes)
            assert list(numbers) == [str(number) for number in range(10)]
    finally:
        for box in boxes:
            box.kill()


def test_only_the_operators_saves_may_use_the_disks_reserve(make_daemon, runtime):
    daemon = make_daemon(LAZY).start()
    with daemon.client() as client:
        box, suspect = client.create(), client.create()
        furnish(box)
        no_room = settings_for(runtime, LAZY, limits={"reserve_disk_mib": 1 << 30})
        assert daemon.reconfigure(no_room).returncode == 0
        for save in (box.pause, lambda: box.snapshot("refused")):
            with pytest.raises(HostError, match=r"still running: the disk is full .*reserve_disk_mib"):
                save()
        assert (has_its_state(box), list(daemon.home.glob("saved/*"))) == (True, [])
        assert daemon.cli("quarantine", suspect.id).returncode == 0
        assert daemon.cli("stop", "--pause").returncode == 0
        assert daemon.process.wait() == 0
        assert len(list(daemon.home.glob("saved/sandbox-*"))) == 2
        daemon.start()
        if runtime == "firecracker":
            # A microVM needs room for its disk. Under gVisor a resume only frees some.
            with pytest.raises(AtCapacity, match="reserve_disk_mib"):
                box.resume()
            assert daemon.reconfigure(settings_for(runtime, LAZY)).returncode == 0
        assert has_its_state(box)
