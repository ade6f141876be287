"""Files, through E2B's SDK."""

import io
import random
from datetime import UTC, datetime

import pytest
from e2b import (
    AuthenticationException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    SandboxException,
)

from tests.support.daemon import wait_until
from tests.support.e2b import Watching, http_to

pytestmark = pytest.mark.slow

ODD_NAMES = ['a "quoted" name', "é/ü 100%.txt", "back\\slash", "semi; filename=x", "a+b&c=d", "line\nbreak"]


@pytest.mark.lab
def test_files_are_written_and_read_in_every_form(box):
    content = random.Random(9).randbytes(3 << 20)
    written = box.files.write("new/dir/a.txt", "héllo")
    assert (written.name, written.path, written.type) == ("a.txt", "/home/user/new/dir/a.txt", FileType.FILE)
    assert box.files.read("~/new/dir/a.txt") == "héllo"
    for data, options in ((content, {}), (io.BytesIO(content), {}), (content, {"gzip": True}), (b"", {})):
        box.files.write("large", data, **options)
        assert box.files.read("large", format="bytes") == (content if data else b"")
    assert "MemTotal" in box.files.read("/proc/meminfo")
    with pytest.raises(FileNotFoundException):
        box.files.read("missing")
    for call in (lambda: box.files.read("new"), lambda: box.files.write("new", "x")):
        with pytest.raises(InvalidArgumentException, match="Is a directory"):
            call()


def test_many_files_keep_their_names(box):
    written = box.files.write_files([{"path": f"odd/{name}", "data": name} for name in ODD_NAMES])
    assert [entry.path for entry in written] == [f"/home/user/odd/{name}" for name in ODD_NAMES]
    assert [box.files.read(f"odd/{name}") for name in ODD_NAMES] == ODD_NAMES


def test_any_user_reaches_any_path_and_owns_what_it_makes(box):
    box.files.write("/srv/app/main.py", "", metadata={"Origin": "a test"})
    box.files.write("secret", "mine", user="root")
    box.files.make_dir("/srv/other/inner", user="nobody")
    paths = ("/srv", "/srv/app", "/srv/app/main.py", "/root/secret", "/srv/other")
    assert [box.files.get_info(path).owner for path in paths] == ["root", "user", "user", "root", "nobody"]
    assert box.files.get_info("/srv/app/main.py").metadata == {"origin": "a test"}
    box.files.write("/srv/app/main.py", "")
    assert box.files.get_info("/srv/app/main.py").metadata is None
    with pytest.raises(AuthenticationException, match="no user"):
        box.files.read("secret", user="nobody-here")


def test_entries_are_described_listed_moved_and_removed(box):
    assert [box.files.make_dir("top/a/b") for _ in range(2)] == [True, False]
    box.files.write("top/z.txt", "12345")
    box.commands.run("ln -s z.txt top/link; ln -s nowhere top/broken")
    info = box.files.get_info("top/z.txt")
    assert (info.size, info.mode, info.permissions, info.group) == (5, 0o644, "-rw-r--r--", "user")
    assert abs((datetime.now(UTC) - info.modified_time.replace(tzinfo=UTC)).total_seconds()) < 600
    assert box.files.get_info("top/link").symlink_target == "/home/user/top/z.txt"
    assert [entry.name for entry in box.files.list("top")] == ["a", "broken", "link", "z.txt"]
    deep = box.files.list("top", depth=2)
    assert (deep[1].path, deep[1].type, deep[1].size > 0) == ("/home/user/top/a/b", FileType.DIR, True)
    assert box.files.list("top/a/b") == []
    assert box.files.rename("top/z.txt", "other/y.txt").path == "/home/user/other/y.txt"
    assert [box.files.exists(path) for path in ("top/z.txt", "other/y.txt", "other/y.txt/x")] == [
        False,
        True,
        False,
    ]
    for _ in range(2):
        box.files.remove("top")
    for call in (box.files.list, box.files.get_info, lambda path: box.files.rename(path, "b")):
        with pytest.raises(FileNotFoundException):
            call("top")
    for call in (box.files.list, box.files.make_dir):
        with pytest.raises(InvalidArgumentException, match="Not a directory"):
            call("other/y.txt")
    box.commands.run("mkdir many; cd many; seq 500 | xargs touch")
    assert len(box.files.list("many")) == 500


def test_a_watch_reports_each_kind_of_change(box, daemon, api_key):
    box.files.make_dir("d")
    watch = Watching(box, "d", recursive=True, include_entry=True)
    box.files.write("d/a", "text")
    wait_until(lambda: watch.has(("write", "a")))
    assert [(event.type.value, event.entry.size) for event in watch.events] == [
        ("create", 4),
        ("chmod", 4),
        ("write", 4),
    ]
    box.commands.run("cd d; mv a b; rm b; mkdir -p x/y; touch x/y/deep")
    wait_until(lambda: watch.has(("rename", "a"), ("create", "b"), ("remove", "b"), ("create", "x/y/deep")))
    watch.handle.stop()
    with daemon.client(api_key) as client:
        wait_until(lambda: not any(job.running for job in client.get(box.sandbox_id).jobs()))
    with pytest.raises(FileNotFoundException):
        Watching(box, "missing")
    with pytest.raises(SandboxException, match="Not a directory"):
        Watching(box, "d/x/y/deep")


def test_a_signed_url_does_what_it_was_signed_for_and_no_more(sandboxes, box, daemon):
    other, name = sandboxes.create(), "a b+c.html"
    other.files.write(name, "the other's")
    with http_to(daemon, Origin="https://page.example") as http:
        assert http.post(box.upload_url(name), files={"file": ("ignored", b"mine")}).status_code == 200
        url = box.download_url(name, use_signature_expiration=600)
        got = http.get(url)
        assert (got.content, got.headers["content-security-policy"]) == (b"mine", "sandbox")
        assert http.get(other.download_url(name)).content == b"the other's"
        assert http.post(box.upload_url("r", user="root"), content=b"raw").json()[0]["path"] == "/root/r"
        assert http.post(url, content=b"changed").status_code == 401
        for changed in (url.replace("html", "txt"), f"{url}0", f"{url}&username=root", box.upload_url(name)):
            assert http.get(changed).status_code == 401
        expired = http.get(box.download_url(name, use_signature_expiration=-10))
        assert expired.json() == {"code": 401, "message": "signature is already expired"}
        box.kill()
        assert http.get(url).status_code == 401
