"""A backup of a daemon at work, and its return into an empty state directory."""

import json
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import Daemon, settings_for, share_snapshots
from tests.support.guest import value_of
from tests.support.saved import flip_a_bit, furnish, has_its_state
from vmpool.admin.backup.archive import IMAGES, INDEX

pytestmark = pytest.mark.slow

LAZY = {"min_ready": 0, "max_ready": 0}
POOLS = {"default": LAZY, "small": {"template": "small", **LAZY}}


@pytest.fixture(scope="module")
def backed_up(runtime, daemon, tmp_path_factory, add_small_template):
    """Gives the file, the tenant's token, and the ids of a running, a paused and a busy sandbox."""
    source = Daemon(tmp_path_factory.mktemp("source"), settings_for(runtime, POOLS))
    share_snapshots(daemon.home, source.home)
    add_small_template(source.home)
    file, is_done = tmp_path_factory.mktemp("backups") / "monday.zip", threading.Event()

    def count():
        while not is_done.is_set():
            value_of(busy, "count += 1; open('count', 'w').write(str(count))")

    try:
        token = source.start().token("--tenant", "shop")
        with source.client(token) as client, ThreadPoolExecutor() as threads:
            running, paused, busy = client.create(), client.create(), client.create("small")
            for box in (running, paused):
                furnish(box)
            paused.snapshot("base")
            paused.pause()
            value_of(busy, "count = 0")
            counting = threads.submit(count)
            done = source.cli("backup", file)
            is_done.set()
            counting.result()
            assert done.returncode == 0, done.stderr
            assert (client.get(running.id).paused, has_its_state(running)) == (False, True)
    finally:
        source.stop()
    # Nothing may lean on the old directory.
    shutil.rmtree(source.home)
    return file, token, (running.id, paused.id, busy.id)


@pytest.fixture
def empty(runtime, tmp_path_factory):
    fresh = Daemon(tmp_path_factory.mktemp("empty"), settings_for(runtime, POOLS))
    yield fresh
    fresh.stop()


def contents_of(home):
    return {path for path in home.rglob("*") if path.suffix != ".lock"}


def test_sandboxes_snapshots_templates_tokens_and_the_log_come_back(backed_up, empty):
    file, token, (running, paused, busy) = backed_up
    done = empty.cli("restore", file)
    assert done.returncode == 0, done.stderr
    with empty.start().client(token) as client:
        copies = [client.get(running), client.get(paused), client.create(snapshot="base")]
        assert list(map(has_its_state, copies)) == [True] * 3
        assert value_of(client.get(busy), "count >= 0") == "True"
        assert client.run_code("6 * 7", pool="small").value == "42"
    assert empty.audit("call", method="pause", sandbox=paused)
    assert "Another vmpool is using" in empty.cli("restore", file).stderr
    empty.stop()
    assert empty.cli("audit", "verify").returncode == 0
    assert "nothing was changed" in empty.cli("restore", file).stderr


def test_it_holds_no_cache_and_only_its_owner_reads_it(backed_up):
    file = backed_up[0]
    with zipfile.ZipFile(file) as archive:
        entries = json.loads(archive.read(INDEX))["entries"]
        members = set(archive.namelist())
    tops = {entry["path"].partition("/")[0] for entry in entries if not entry["path"].endswith(".pem")}
    assert tops == {"audit", "kept", "saved", "state.db", "templates"}
    images = {path.name for path in file.with_name(IMAGES).iterdir()}
    assert images
    assert not images & members
    assert (file.stat().st_mode | file.with_name(IMAGES).stat().st_mode) & 0o077 == 0


def cut_short(file):
    with file.open("r+b") as opened:
        opened.truncate(file.stat().st_size - 100)


def with_index(change):
    def rewrite(file):
        with zipfile.ZipFile(file, "a") as archive, pytest.warns(UserWarning, match="Duplicate name"):
            index = json.loads(archive.read(INDEX))
            change(index)
            archive.writestr(INDEX, json.dumps(index))

    return rewrite


def lose_an_image(index):
    entry = next(entry for entry in index["entries"] if entry["source"])
    entry["checksum"] = "0" * 32


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (flip_a_bit, "damaged or incomplete"),
        (cut_short, "damaged or incomplete"),
        (lambda file: file.write_text("notes"), "not from `vmpool backup`"),
        (with_index(lambda index: index.update(version=99)), "newer vmpool"),
        (with_index(lambda index: index["entries"][-1].update(path="../escaped")), "damaged or incomplete"),
        (with_index(lose_an_image), "--without-images"),
    ],
)
def test_a_bad_backup_is_refused_before_anything_is_changed(backed_up, empty, tmp_path, harm, message):
    harm(file := shutil.copy(backed_up[0], tmp_path / "harmed.zip"))
    (tmp_path / IMAGES).symlink_to(backed_up[0].with_name(IMAGES))
    before = contents_of(empty.home)
    done = empty.cli("restore", file)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (1, True, False), (
        done.stderr
    )
    assert contents_of(empty.home) == before


def test_a_stopped_daemon_is_backed_up_too(backed_up, empty, make_daemon, tmp_path):
    file, token, (running, *_) = backed_up
    assert empty.cli("restore", file).returncode == 0
    assert empty.cli("backup", "--without-images", tmp_path / "again.zip").returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["again.zip"]
    other = make_daemon(POOLS)
    assert other.cli("restore", tmp_path / "again.zip").returncode == 0
    with other.start().client(token) as client:
        assert has_its_state(client.get(running))
