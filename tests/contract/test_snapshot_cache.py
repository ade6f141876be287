"""A pool's snapshot is a cache, and the pool builds it again whatever happens to it."""

import os
import re
import shutil

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import value_of
from tests.support.saved import flip_a_bit, largest_file
from vmpool.pool.snapshot_cache import CachedSnapshot

pytestmark = pytest.mark.slow

DAMAGES = {
    "truncated": lambda snapshot: os.truncate(largest_file(snapshot), 4096),
    "deleted": lambda snapshot: shutil.rmtree(snapshot.parent),
    "bit-flipped": lambda snapshot: flip_a_bit(largest_file(snapshot)),
}


def own_snapshot(daemon):
    """Ends the sharing of its files with other tests' daemons, and gives its directory."""
    (snapshot,) = daemon.home.glob("snapshots/*")
    for file in list(snapshot.iterdir()):
        shutil.copy2(file, daemon.home / "copy")
        (daemon.home / "copy").rename(file)
    return snapshot


@pytest.mark.parametrize("how", [pytest.param("truncated", marks=pytest.mark.lab), "deleted", "bit-flipped"])
def test_callers_only_wait_when_the_snapshot_is_damaged_under_a_running_daemon(make_daemon, how):
    # Two pools share the snapshot.
    daemon = make_daemon({name: {"min_ready": 0, "max_ready": 0} for name in ("default", "twin")})
    snapshot = own_snapshot(daemon)
    with daemon.start().client() as client:
        wait_until(lambda: all(pool["settled"] for pool in client.status()["pools"].values()))
        DAMAGES[how](snapshot)
        for pool in ("default", "twin"):
            assert value_of(client, "6 * 7", pool=pool) == "42"
        wait_until(lambda: not CachedSnapshot(snapshot).damage(), 60)
    assert daemon.log().count("snapshot is built again, because") == 1


def test_a_pool_that_nobody_calls_mends_too_and_drops_the_clones_of_the_damaged_snapshot(make_daemon):
    daemon = make_daemon()
    snapshot = own_snapshot(daemon)
    with daemon.start().client() as client:
        wait_until(lambda: daemon.pool()["settled"])
        earlier = daemon.machines()
        DAMAGES["bit-flipped"](snapshot)
        wait_until(lambda: not earlier & daemon.machines(), 60)
        assert (CachedSnapshot(snapshot).damage(), value_of(client, "6 * 7")) == (None, "42")


def test_doctor_names_a_pool_that_cannot_mend_and_the_pool_mends_once_it_can(make_daemon):
    daemon = make_daemon({"default": {"min_ready": 1}})
    snapshots = own_snapshot(daemon).parent
    with daemon.start().client() as client:
        wait_until(lambda: daemon.pool()["settled"])
        shutil.rmtree(snapshots)
        snapshots.write_text("in the way")
        client.create().kill()
        wait_until(lambda: daemon.pool()["last_error"], 60)
        report = daemon.cli("doctor")
        assert report.returncode == 1
        assert re.search(r"error +pool default: clones: .*Not a directory", report.stdout), report.stdout
        snapshots.unlink()
        wait_until(lambda: not daemon.pool()["last_error"], 120)
        assert (value_of(client, "6 * 7"), daemon.cli("doctor").returncode) == ("42", 0)


def test_a_snapshot_with_the_right_checksums_that_does_not_restore_is_built_again(make_daemon):
    daemon = make_daemon()
    cached = CachedSnapshot(own_snapshot(daemon))
    (cached.directory / "checksums.json").unlink()
    for file in cached.directory.iterdir():
        file.write_text("nonsense")
    cached.directory.rename(cached.partial)
    cached.publish()
    with daemon.start().client() as client:
        assert value_of(client, "6 * 7") == "42"
    assert "does not restore" in daemon.log()


def test_damage_that_was_done_while_no_daemon_ran_is_found_by_its_checksum(make_daemon):
    daemon = make_daemon()
    snapshot = own_snapshot(daemon)
    file = largest_file(snapshot)
    flip_a_bit(file)
    with daemon.start().client() as client:
        assert value_of(client, "6 * 7") == "42"
    assert f"{file} is damaged" in daemon.log()
