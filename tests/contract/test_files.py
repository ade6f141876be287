"""File calls."""

import errno
import hashlib
import io
import os
import random

import pytest

from tests.support.daemon import DISK_MIB, wait_until
from tests.support.guest import output_of, value_of
from vmpool import FileError
from vmpool.deadlines import SCALE


def failure_of(call, *arguments, **options):
    with pytest.raises(FileError) as failed:
        call(*arguments, **options)
    return failed.value


@pytest.mark.lab
def test_any_bytes_go_in_and_out(box):
    for content in (b"", bytes(range(256)) * 9, random.Random(1).randbytes((3 << 20) + 1)):
        box.write_file("deep/er/file", content)
        assert box.read_file("deep/er/file") == content
        assert output_of(box, "sha256sum <deep/er/file").split()[0] == hashlib.sha256(content).hexdigest()
    assert box.read_file("deep/er/file", offset=300_000, length=5) == content[300_000:300_005]
    assert box.read_file("deep/er/file", offset=1 << 40) == b""
    assert b"MemTotal" in box.read_file("/proc/meminfo")


@pytest.mark.slow
def test_a_large_file_streams_both_ways_in_flat_memory(make_daemon, tmp_path):
    daemon = make_daemon().start()
    block = random.Random(2).randbytes(1_000_000)
    with (tmp_path / "in").open("wb") as file:
        for number in range(300):
            file.write(block[number:] + block[:number])
    with daemon.client() as client, client.create() as box:
        before = daemon.peak_memory_mib()
        with (tmp_path / "in").open("rb") as source, (tmp_path / "out").open("w+b") as target:
            box.write_file("big", source)
            box.download("big", target)
            source.seek(0), target.seek(0)
            assert (
                hashlib.file_digest(source, "sha256").digest()
                == hashlib.file_digest(target, "sha256").digest()
            )
        assert daemon.peak_memory_mib() - before < 24


def test_a_file_past_a_limit_is_refused_before_it_moves(box, tmp_path):
    with (tmp_path / "sparse").open("w+b") as sparse:
        sparse.truncate(2 * DISK_MIB << 20)
        assert f"Larger than {DISK_MIB} MiB" in str(failure_of(box.write_file, "big", sparse))
    output_of(box, "truncate -s 2G sparse")
    assert "Larger than 1024 MiB" in str(failure_of(box.read_file, "sparse"))


def test_any_name_that_linux_allows_works(box):
    names = [
        "a b",
        "-rf",
        "$(id)",
        "line\nbreak",
        "\x1b[31m",
        "語" * 85,
        os.fsdecode(b"\xff\xfe"),
        "*",
        "...",
        "\\",
    ]
    for name in names:
        box.write_file(f"odd/{name}", os.fsencode(name))
    assert sorted(entry.name for entry in box.list_files("odd")) == sorted(names)
    for entry in box.list_files("odd"):
        assert box.read_file(entry.path) == os.fsencode(entry.name)
    assert "\x1b" not in str(failure_of(box.read_file, "\x1b[2Jmissing"))


def test_a_listing_shows_links_as_links_and_ends(box):
    output_of(
        box, "mkdir -p d/sub d/shut; ln -s gone d/stale; ln -s . d/loop; mkfifo d/sub/pipe; chmod 0 d/shut"
    )
    listed = [(entry.name, entry.type, entry.link_target) for entry in box.list_files("d", recursive=True)]
    assert listed == [
        ("loop", "symlink", "."),
        ("shut", "directory", None),
        ("stale", "symlink", "gone"),
        ("sub", "directory", None),
        ("sub/pipe", "other", None),
    ]
    output_of(box, "mkdir many; cd many; touch $(seq 1500)")
    assert len(box.list_files("many")) == 1500
    assert len(box.list_files("many", limit=7)) == 7


def test_uploads_cells_and_commands_act_as_one_user(box):
    box.write_file("d/log.txt", "upload\n")
    value_of(box, "with open('d/log.txt', 'a') as log: log.write('cell\\n')")
    assert (
        output_of(box, "echo shell >>d/log.txt; chmod +x d/log.txt; cat d/log.txt") == "upload\ncell\nshell\n"
    )
    box.write_file("d/log.txt", "again")
    info = box.stat("d/log.txt")
    assert (info.name, info.size, info.mode, info.owner) == ("log.txt", 5, 0o755, "user")
    box.make_symlink("link", "d/log.txt")
    box.write_file("/home/user/link", "through", user="root")
    assert (box.stat("link").type, box.read_file("d/log.txt"), box.stat("d/log.txt").owner) == (
        "symlink",
        b"through",
        "user",
    )
    assert failure_of(box.write_file, "/etc/mine", "").errno == errno.EACCES
    assert failure_of(box.read_file, "/etc/shadow").errno == errno.EACCES
    assert box.read_file("/etc/shadow", user="root")


def test_files_move_and_go(box):
    box.make_directory("a/b")
    box.make_directory("a/b")
    box.write_file("a/b/file", "x", mode=0o600)
    box.write_file("outside/kept", "x")
    box.make_symlink("a/link", "../outside")
    box.move("a", "new/place")
    assert box.stat("new/place/b/file").mode == 0o600
    assert failure_of(box.remove, "new").errno == errno.ENOTEMPTY
    box.remove("new", recursive=True)
    assert failure_of(box.stat, "new").errno == errno.ENOENT
    assert box.read_file("outside/kept") == b"x"
    box.write_file("/dev/shm/far", "x")
    assert "mv" in str(failure_of(box.move, "/dev/shm/far", "near"))


def test_what_is_not_a_regular_file_is_refused_and_never_hangs(box):
    output_of(box, "mkfifo pipe; ln -s self self")
    for path in ("pipe", "/dev/zero", ".", "self"):
        assert path in str(failure_of(box.read_file, path))
        assert path in str(failure_of(box.write_file, path, "x"))


def test_a_write_that_breaks_off_keeps_the_old_file(box):
    class Failing(io.RawIOBase):
        blocks = 0

        def read(self, size):
            self.blocks += 1
            if self.blocks > 20:
                raise OSError("the source failed")
            return bytes(size)

    box.write_file("d/file", "old")
    with pytest.raises(OSError, match="the source failed"):
        box.write_file("d/file", Failing())
    wait_until(lambda: [entry.name for entry in box.list_files("d")] == ["file"])
    assert box.read_file("d/file") == b"old"


@pytest.mark.lab
def test_a_watch_reports_changes_in_new_directories_too(box):
    box.make_directory("d")
    seen = set()

    def has_seen(*wanted):
        seen.update((event.kind, event.name) for event in watch.read(wait_s=SCALE))
        return seen >= set(wanted)

    with box.watch("d", recursive=True) as watch:
        output_of(box, "mkdir -p d/a/b; touch d/a/b/early")
        wait_until(lambda: has_seen(("created", "a"), ("created", "a/b/early")))
        output_of(box, "echo more >>d/a/b/early; mv d/a/b/early d/late")
        wait_until(lambda: has_seen(("modified", "a/b/early"), ("removed", "a/b/early"), ("created", "late")))
    assert failure_of(box.watch, "missing").errno == errno.ENOENT


def test_a_recursive_listing_names_what_it_cannot_read(box):
    box.run_command("mkdir -p top/locked && touch top/locked/file && chmod 0 top/locked")
    with pytest.warns(UserWarning, match="lacks what is in locked"):
        assert [entry.name for entry in box.list_files("top", recursive=True)] == ["locked"]


@pytest.mark.parametrize("size", [3, 17 << 20])
@pytest.mark.slow
def test_a_file_that_exists_is_written_as_the_shell_would(box, size):
    new = os.urandom(size)
    output_of(box, "echo 'the old text' >a; ln a b")
    output_of(
        box,
        "mkdir /srv/app; install -o user /dev/null /srv/app/mine; install -m 666 /dev/null /srv/app/ours",
        user="root",
    )
    for path, same in [("a", "b"), ("/srv/app/mine",) * 2, ("/srv/app/ours",) * 2]:
        box.write_file(path, new)
        assert box.read_file(same) == new
    assert (
        output_of(box, "stat -c %U /srv/app/*; ls -A /tmp /srv/app | grep -c vmpool || true")
        == "user\nroot\n0\n"
    )


@pytest.mark.slow
def test_a_watcher_of_a_file_sees_every_write(box):
    box.write_file("app.js", "console.log('version 0')")
    job = box.start("node --watch app.js")
    for version in range(1, 4):
        wait_until(lambda: f"version {version - 1}\nCompleted" in job.read().stdout)  # noqa: B023
        box.write_file("app.js", f"console.log('version {version}')")
    wait_until(lambda: "version 3" in job.read().stdout)


def test_a_relative_path_has_one_base_for_every_user(box):
    box.write_file("repo/test_hidden.py", "assert 0", user="root")
    assert "assert 0" in output_of(box, "cat /home/user/repo/test_hidden.py")
    assert output_of(box, "pwd; ls", cwd="repo", user="root") == "/home/user/repo\ntest_hidden.py\n"
    assert [box.stat(path, user="root").path for path in (".", "~")] == ["/home/user", "/root"]
