"""Whatever a sandbox can hold within its limits, it can be saved with, and comes back."""

import sys
from pathlib import Path

import pytest

from tests.support import release
from tests.support.assets import RELEASE, debian_runsc
from tests.support.daemon import MAX_PROCESSES, VMPOOL, settings_for, wait_until
from tests.support.guest import output_of, running, value_of
from vmpool.config.writing import as_toml
from vmpool.deadlines import SCALE
from vmpool.host import cgroups
from vmpool.images import kernel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600 * SCALE)]

LAZY = {"min_ready": 0, "max_ready": 0}
DEFAULT_SIZE = {"default": {"memory_mib": 512, "disk_mib": 1024, "max_processes": 256, **LAZY}}
KERNEL_FILE = kernel.guest_kernel(docker=False).path / kernel.KERNEL
PATIENT = {"timeout_s": 300 * SCALE}

FILL = """
import os, zlib
for number in range(850):
    with open(f"file-{number}", "wb") as file:
        file.write(os.urandom(1_000_000))
variable = [os.urandom(1_000_000) for _ in range(300)]

def digest():
    crc = 0
    for number in range(850):
        with open(f"file-{number}", "rb") as file:
            crc = zlib.crc32(file.read(), crc)
    for piece in variable:
        crc = zlib.crc32(piece, crc)
    return crc

digest()
"""


def digest_of(box):
    return value_of(box, "digest()", **PATIENT)


def memory_limit_mib(record):
    return cgroups.memory_limit(Path(record["cgroups"][1])) >> 20


def test_850_mb_of_files_and_a_300_mb_variable_come_back_from_a_pause_a_snapshot_and_a_fork(make_daemon):
    with make_daemon(DEFAULT_SIZE).start().client() as client:
        box = client.create()
        expected = value_of(box, FILL, **PATIENT)
        box.pause()
        assert digest_of(box) == expected
        with box.fork()[0] as child:
            assert digest_of(child) == expected
        box.snapshot("full")
        assert digest_of(box) == expected
        box.kill()
        with client.create(snapshot="full") as copy:
            assert digest_of(copy) == expected
        client.remove_snapshot("full")


def test_full_saves_that_the_last_release_made_come_back(make_daemon, runtime):
    # That release cannot start a sandbox on a current runsc, so this is the one that its saves have.
    # And it would look for a guest kernel from its own recipe.
    programs = {"gvisor": {"binary": str(debian_runsc())}, "firecracker": {"kernel": str(KERNEL_FILE)}}
    daemon = make_daemon(DEFAULT_SIZE, **programs)
    with daemon.editing_config() as settings:
        del settings["pools"]["default"]["preload"]
    daemon.program = [sys.executable, release.__file__, RELEASE.require()]
    with daemon.start().client() as client:
        box = client.create()
        expected = value_of(box, FILL, **PATIENT)
        box.snapshot("full")
        box.pause()
    daemon.stop()
    daemon.program = VMPOOL
    daemon.config.write_text(as_toml(settings_for(runtime, DEFAULT_SIZE)))
    with daemon.start().client() as client:
        box = client.get(box.id)
        assert digest_of(box) == expected
        with box.fork()[0] as child:
            assert digest_of(child) == expected
        box.kill()
        with client.create(snapshot="full") as copy:
            assert digest_of(copy) == expected
        client.remove_snapshot("full")


def test_a_sandbox_with_a_full_disk_and_all_its_processes_comes_back(box):
    value_of(box, "kept = 42")
    output_of(box, f"for _ in $(seq {MAX_PROCESSES - 10}); do sleep 9999 & done")
    assert box.run_command("cat /dev/zero >full", **PATIENT).exit_code == 1
    size = output_of(box, "stat -c %s full")
    box.pause()
    assert (value_of(box, "kept"), output_of(box, "stat -c %s full")) == ("42", size)
    assert running(box, "sleep") == MAX_PROCESSES - 10


@pytest.mark.gvisor
def test_a_sandbox_whose_save_needs_more_memory_than_it_may_use_comes_back(make_daemon):
    """Each file lives in the sentry's heap, and a save needs several times that heap."""
    daemon = make_daemon({"default": {"memory_mib": 128, "disk_mib": 16, **LAZY}}).start()
    with daemon.client() as client, client.create() as box:
        value_of(box, "import os\nfor n in range(60_000): os.close(os.open(str(n), os.O_CREAT))", **PATIENT)
        box.pause()
        assert value_of(box, "sum(map(str.isdigit, os.listdir()))", **PATIENT) == "60000"


@pytest.mark.lab
def test_the_memory_that_a_save_or_a_restore_was_given_is_taken_back(daemon, box):
    usual = memory_limit_mib(daemon.record_of(box))
    with box.fork()[0] as child:
        for record in map(daemon.record_of, (box, child)):
            wait_until(lambda record=record: memory_limit_mib(record) == usual, 90)
