"""What a release stored opens in every later one. The directories under `stored` never change.

Their manifests and records are real. Lines of text stand for memory, disks and programs.
"""

import asyncio
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmpool import HostError
from vmpool.images.templates import Templates
from vmpool.saved.catalog import SnapshotCatalog
from vmpool.saved.checksums import checksum
from vmpool.saved.manifest import Manifest
from vmpool.saved.store import SavedStore, paused_key, snapshot_key
from vmpool.service.api.views import describe_snapshot

PAUSED, SNAPSHOT = paused_key("sb" + "a" * 24), snapshot_key("shop", "base")


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored/1", tmp_path / "home")


def loaded(home):
    store = SavedStore(home)
    store.load()
    return store


def test_version_1_opens_whole(home):
    store = loaded(home)
    for key, runtime in ((PAUSED, "firecracker"), (SNAPSHOT, "gvisor")):
        saved = store.get(key)
        saved.verify(store.artifacts)
        lease, origin = saved.manifest.lease, saved.manifest.origin
        assert (lease.env, lease.allow, lease.lifetime_s) == ({"NAME": "Zoë"}, ["*.example.com:443"], 86340)
        spec = origin.spec(store.artifacts)
        assert (origin.runtime, spec.memory_mib) == (runtime, 512)
        assert spec.template_image.read_text() == "Stands for the template.\n"
    assert store.get(PAUSED).manifest.lease.paused_by_user
    assert describe_snapshot(store.get(SNAPSHOT))["template"] == "app"
    assert SnapshotCatalog(store).stored_bytes("shop") == 24576
    template = Templates(home).find("app")
    assert (template.user, template.start, Path(template.image).parent) == (
        "app",
        "serve",
        home / "templates/images",
    )


async def test_what_cannot_be_read_is_named_and_kept_with_all_that_it_may_need(home):
    manifest = home / "saved" / PAUSED / "manifest"
    whole, parts = manifest.read_bytes(), set(home.glob("kept/*"))
    for content, message in (
        (whole.replace(b"saved 1", b"saved 99"), "written by a newer vmpool"),
        (whole.replace(b"shop", b"shoe"), "is damaged"),
        (whole[:100], "is damaged"),
        (b"", "is damaged"),
    ):
        manifest.write_bytes(content)
        store = loaded(home)
        with pytest.raises(HostError, match=f"{manifest} .*{message}"):
            store.get(PAUSED)
        store.drop_unused_parts(set())
        assert (manifest.read_bytes(), set(home.glob("kept/*"))) == (content, parts)
    await asyncio.wait([store.remove(PAUSED)])
    store.drop_unused_parts(set())
    await store.finish_deletions()
    store.get(SNAPSHOT).verify(store.artifacts)
    assert len(list(home.glob("kept/*"))) == len(Manifest.read(home / "saved" / SNAPSHOT).origin.parts)


def test_a_missing_file_is_named(home):
    store = loaded(home)
    for path in (home / "saved" / PAUSED / "memory", next(home.glob("kept/*/jailer"))):
        path.unlink()
        with pytest.raises(HostError, match=f"{path} is damaged"):
            store.get(PAUSED).verify(store.artifacts)


@given(
    st.dictionaries(st.integers(0, (1 << 20) - 1), st.integers(0, 255), max_size=4),
    st.integers(0, (1 << 20) - 1),
)
def test_a_checksum_sees_every_byte_and_no_hole(tmp_path_factory, marks, changed):
    sparse, full = (tmp_path_factory.getbasetemp() / name for name in ("sparse", "full"))
    content = bytearray(1 << 20)
    with sparse.open("wb") as file:
        file.truncate(len(content))
        for offset, value in marks.items():
            file.seek(offset)
            file.write(bytes([value]))
            content[offset] = value
    full.write_bytes(content)
    assert checksum(sparse) == checksum(full, dig_holes=True) == checksum(full)
    assert full.read_bytes() == content
    content[changed] ^= 1
    full.write_bytes(content)
    assert checksum(full) != checksum(sparse)
