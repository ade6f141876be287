"""What only a microVM has of its own: vCPUs, a clock and a disk on the host's."""

import asyncio
import time

import pytest

from tests.support.guest import output_of, value_of
from tests.support.service import call, service_of
from vmpool.deadlines import SCALE
from vmpool.guests import guest as guest_module

pytestmark = [pytest.mark.firecracker, pytest.mark.lab, pytest.mark.slow]

HOP_BETWEEN_CPUS = """
import os, time
readings = []
for turn in range(100):
    os.sched_setaffinity(0, [turn % 2])
    readings.append(time.monotonic_ns())
readings == sorted(readings)
"""
WRITE_PAST_THE_CACHE = """
import mmap, os, time
fd, block = os.open("file", os.O_WRONLY | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, 4 << 20)
began = time.monotonic()
for _ in range(20):
    os.pwrite(fd, block, 0)
time.monotonic() - began
"""


def test_two_vcpus_share_one_clock_after_a_restore_and_the_disk_is_limited(make_daemon):
    small = {"vcpus": 2, "disk_mib": 16, "disk_mib_s": 8, "min_ready": 0, "max_ready": 0}
    daemon = make_daemon({"default": small}).start()
    with daemon.client() as client, client.create() as box:
        box.pause()
        assert value_of(box, HOP_BETWEEN_CPUS) == "True"
        source = output_of(box, "cat /sys/devices/system/clocksource/clocksource0/current_clocksource")
        assert source in ("kvm-clock\n", "arch_sys_counter\n")
        # Of these 80 MiB, the disk's size and one second's worth are free. No host can make it quicker.
        assert float(value_of(box, WRITE_PAST_THE_CACHE)) > (80 - 16 - 8) / 8 - 0.5


async def test_a_clock_that_falls_behind_is_put_right(make_daemon, monkeypatch):
    monkeypatch.setattr(guest_module, "SET_CLOCK_EVERY_S", 0.3 * SCALE)

    async def run(command):
        done = await call(service, "run_command", sandbox=box["id"], command=command, user="root")
        return done["stdout"]

    async with service_of(make_daemon({"default": {"min_ready": 0}})) as service:
        box = await call(service, "create")
        assert int(await run("date -s '1 hour ago' +%s")) < time.time() - 3000
        async with asyncio.timeout(20 * SCALE):
            while abs(int(await run("date +%s")) - time.time()) > 60:
                await asyncio.sleep(0.1 * SCALE)
