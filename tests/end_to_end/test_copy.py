"""`vmpool cp`."""

import os
from types import SimpleNamespace

import pytest

from tests.support.guest import output_of
from vmpool import BadRequest
from vmpool.client.blocking import Transport
from vmpool.client.calls import SandboxAddress
from vmpool.client.directories import download_directory


def contents(root):
    def describe(path):
        return (
            os.readlink(path)
            if path.is_symlink()
            else path.is_dir() or (path.read_bytes(), path.stat().st_mode)
        )

    return {path.relative_to(root).as_posix(): describe(path) for path in root.rglob("*")}


def test_a_directory_goes_in_and_comes_out_the_same(daemon, box, tmp_path):
    source = tmp_path / "project"
    (source / "src/empty").mkdir(parents=True)
    (source / os.fsdecode(b"src/\xff -\n.bin")).write_bytes(bytes(range(256)))
    (source / "run").touch(0o755)
    (source / "src/link").symlink_to("../run")
    assert daemon.cli("cp", source, f"{box.id}:").returncode == 0
    assert daemon.cli("cp", f"{box.id}:project", tmp_path / "back").returncode == 0
    assert contents(tmp_path / "back") == contents(source)
    assert daemon.cli("cp", source / "run", f"{box.id}:new/name").returncode == 0
    assert daemon.cli("cp", f"{box.id}:new/name", tmp_path).returncode == 0
    assert (tmp_path / "name").stat().st_mode & 0o777 == 0o755
    assert "No such file" in daemon.cli("cp", f"{box.id}:missing", tmp_path).stderr
    assert "No such file" in daemon.cli("cp", tmp_path / "missing", f"{box.id}:").stderr


def test_no_link_leads_a_copy_out_of_its_destination(daemon, box, tmp_path):
    outside, destination = tmp_path / "outside", tmp_path / "copy"
    outside.mkdir()
    (outside / "file").write_text("untouched")
    untouched = contents(outside)
    links = f"ln -s {outside} absolute; ln -s ../outside up; ln -s . here; ln -s here/../outside around"
    output_of(box, f"mkdir d; cd d; {links}; mkfifo pipe; install -m 6755 /dev/null setuid")
    done = daemon.cli("cp", f"{box.id}:d", destination)
    assert contents(destination) == {"here": ".", "setuid": (b"", 0o100755)}
    assert done.stderr.count("skipped") == 4
    # Links that the destination holds already are not followed either.
    (destination / "file").symlink_to(outside / "file")
    (destination / "sub").symlink_to(outside)
    output_of(box, "mkdir -p e/sub; echo changed | tee e/file e/sub/file")
    assert daemon.cli("cp", f"{box.id}:e/.", destination).returncode == 1
    assert contents(outside) == untouched


@pytest.mark.parametrize("name", ["../escaped", "/tmp/escaped", "..", "", "a\0b"])
def test_a_name_that_only_a_hostile_agent_could_offer_is_refused(tmp_path, name):
    transport = SimpleNamespace(send=lambda _: [SimpleNamespace(name=name, type="file", mode=0o644)])
    with pytest.raises(BadRequest, match="impossible name"):
        Transport.run(transport, download_directory(SandboxAddress("sb"), "d", tmp_path / "copy"))
    assert contents(tmp_path) == {"copy": True}
