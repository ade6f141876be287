"""Read-only data that a tenant stores once and mounts in many sandboxes."""

import io
import json
import os
import tarfile

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import output_of
from tests.support.images import layer
from vmpool import BadRequest, FileError, NotAllowed

pytestmark = pytest.mark.slow

DATA = {"/data": "prices"}


@pytest.fixture
def own(make_daemon, add_small_template):
    pools = {"default": {"template": "small", "min_ready": 0}}
    daemon = make_daemon(pools, server={"listen": "127.0.0.1:0"}, tenants={"tight": {"max_stored_mib": 8}})
    add_small_template(daemon.home)
    return daemon.start()


@pytest.fixture
def builder(own):
    with own.remote(own.token("--tenant", "lab", "--allow-build")) as client:
        yield client


@pytest.fixture
def folder(tmp_path):
    (top := tmp_path / "prices").mkdir()
    (top / "Zoë's 1, 2").mkdir(0o700)
    (top / "Zoë's 1, 2/a.csv").write_text("tea,3\n")
    (top / "Zoë's 1, 2/a.csv").chmod(0o600)
    (top / "latest").symlink_to("Zoë's 1, 2/a.csv")
    (top / "large").write_bytes(bytes(range(256)) * 8192)
    return top


def files_of(daemon):
    return [path for path in daemon.home.glob("tenants/**/*") if not path.is_dir()]


@pytest.mark.lab
def test_a_volume_is_read_only_and_outlasts_its_removal_in_all_that_has_it(own, builder, folder):
    made = builder.create_volume("prices", folder)
    assert [vars(each) for each in builder.list_volumes()] == [vars(made)]
    box = builder.create(volumes={"/data/": "prices", "/srv/a b,c": "prices"})
    assert box.volumes == {"/data": "prices", "/srv/a b,c": "prices"}
    assert box.run_command("cat /data/latest '/srv/a b,c/latest'", user="1234").stdout == "tea,3\n" * 2
    with pytest.raises(FileError, match="Read-only"):
        box.write_file("/data/new", "", user="root")
    box.run_code("half_read = open('/data/large', 'rb', buffering=0); half_read.read(1000)")
    builder.remove_volume("prices")
    with pytest.raises(BadRequest, match="no volume `prices`"):
        builder.create(volumes=DATA)
    assert own.cli("prune").returncode == 0
    (copy,) = box.fork()
    copy.snapshot("saved")
    copy.kill()
    box.pause()
    assert own.cli("prune").returncode == 0
    assert files_of(own) == []
    for each in (box, builder.create(snapshot="saved")):
        assert each.run_code("print(half_read.read(1)[0], len(half_read.read()))").stdout == "232 2096151\n"
        assert output_of(each, "cat /data/latest") == "tea,3\n"


@pytest.mark.gvisor
def test_only_its_own_tenant_sees_a_volume_and_only_a_builder_changes_one(own, builder, folder):
    builder.create_volume("prices", folder)
    with pytest.raises(BadRequest, match="already"):
        builder.create_volume("prices", folder)
    end_user = builder.create_token(labels={"user": "one"})
    for token in (own.token("--tenant", "other", "--allow-build"), end_user):
        with own.client(token) as stranger, pytest.raises(BadRequest, match="no volume `prices`"):
            stranger.create(volumes=DATA)
    with own.client(own.token("--tenant", "other", "--allow-build")) as stranger:
        assert stranger.list_volumes() == []
        for name in ("prices", "lab/prices"):
            with pytest.raises(BadRequest, match="You have no volume"):
                stranger.remove_volume(name)
    with own.client(own.token("--tenant", "lab")) as colleague:
        assert colleague.create(volumes=DATA).read_file("/data/latest") == b"tea,3\n"
        with pytest.raises(NotAllowed, match="--allow-build"):
            colleague.create_volume("more", folder)
        with pytest.raises(NotAllowed, match="--allow-build"):
            colleague.remove_volume("prices")
        with pytest.raises(NotAllowed, match="--allow-list"):
            colleague.list_volumes()
    assert own.cli("volume", "remove", "lab/prices").returncode == 0
    assert builder.list_volumes() == []


@pytest.mark.gvisor
def test_the_command_line_stores_an_archive_that_a_restart_and_a_backup_keep(
    own, make_daemon, folder, tmp_path
):
    with tarfile.open(tmp_path / "prices.tgz", "w:gz") as archive:
        archive.add(folder, ".")
    for name in ("prices", "removed"):
        assert own.cli("volume", "create", name, tmp_path / "prices.tgz").stderr == ""
    held = own.cli("create", "--volume", "removed:/old:ro").stdout.strip()
    assert own.cli("exec", held, "cat /old/latest").stdout == "tea,3\n"
    assert own.cli("volume", "remove", "removed").returncode == 0
    own.leave()
    own.start()
    assert own.cli("prune").returncode == 0
    assert own.cli("exec", held, "cat /old/large >/dev/null").returncode == 0
    (listed,) = json.loads(own.cli("volume", "list", "--json").stdout)
    df = {row["kind"]: row for row in json.loads(own.cli("df", "--json").stdout)}
    assert (listed["name"], df["volumes"]["count"], df["volumes"]["bytes"] >= 2 << 20) == ("prices", 1, True)
    assert own.cli("backup", tmp_path / "backup").returncode == 0
    own.stop()
    fresh = make_daemon({"default": {"template": "small", "min_ready": 0}})
    assert fresh.cli("restore", tmp_path / "backup").returncode == 0
    with fresh.start().client() as client:
        assert client.get(held).read_file("/old/latest") == b"tea,3\n"
        assert client.create(volumes=DATA).read_file("/data/latest") == b"tea,3\n"


@pytest.mark.gvisor
def test_a_bad_or_large_archive_is_refused_and_leaves_nothing(own, tmp_path):
    with tarfile.open(tmp_path / "zeros", "w:gz") as archive:
        (info := tarfile.TarInfo("zeros")).size = 64 << 20
        archive.addfile(info, io.BytesIO(bytes(info.size)))
    (tmp_path / "text").write_text("tea,3\n")
    refused = {
        layer(tmp_path / "up", {"../../../../escaped": b""}): "leads out of the archive's folder",
        layer(
            tmp_path / "link", {"out": str(tmp_path), "out/escaped": b""}
        ): "a link or a file is in its way",
        layer(tmp_path / "noise", {"noise": os.urandom(24 << 20)}): "left of your quota of 8 MiB",
        tmp_path / "zeros": "8 MiB that is left of your quota",
        tmp_path / "text": "not a tar file",
        tmp_path / "missing": "not a folder or a tar file",
    }
    with own.remote(own.token("--tenant", "tight", "--allow-build")) as client:
        for path, problem in refused.items():
            with pytest.raises((BadRequest, NotAllowed), match=problem):
                client.create_volume("bad", path)
        assert client.list_volumes() == []
    assert (files_of(own), [*own.home.rglob("escaped"), *tmp_path.glob("escaped")]) == ([], [])


@pytest.mark.gvisor
def test_a_removed_volume_counts_against_the_quota_until_no_sandbox_has_it(own, tmp_path):
    archive = layer(tmp_path / "archive", {"noise": os.urandom(5 << 20)})
    with own.client(own.token("--tenant", "tight", "--allow-build")) as client:
        size = client.create_volume("prices", archive).size
        assert client.status()["stored_bytes"] == size
        box = client.create(volumes=DATA)
        client.remove_volume("prices")
        with pytest.raises(NotAllowed, match="still uses a removed one"):
            client.create_volume("again", archive)
        box.kill()
        client.create_volume("again", archive)
        client.remove_volume("again")
    wait_until(lambda: not files_of(own))
