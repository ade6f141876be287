"""The store of tenants' images, the archives that fill it, and the rules for mounting them."""

import asyncio
import gzip
import json
import os
import tarfile

import pytest

from tests.support.fake_host import OWNER
from tests.support.images import layer
from vmpool import BadRequest
from vmpool.building.tree_archive import TooLarge, unpack_tree
from vmpool.client.folder_archive import FolderArchive
from vmpool.client.ignore_file import IgnoreFile
from vmpool.images.tenant_images import ImageKey, TenantImage, TenantImageStore
from vmpool.pool import variant_pools
from vmpool.rpc import requests
from vmpool.service.caller import Caller

VERSION_1 = {
    "version": 1,
    "tenant": "shop",
    "kind": "template",
    "name": "app",
    "file": "0123.erofs",
    "size": 4096,
    "saved_at": 1.5,
    "settings": {"user": "app", "workdir": "/srv", "env": {"A": "1"}, "start": "serve", "source": "a build"},
    "min_sizes": {"memory_mib": 768},
}


async def add(store, tenant, name=None, key=None, size=10, kind="template"):
    (file := store.directory.with_name("fresh")).write_bytes(bytes(size))
    with store.pinning() as pin:
        path = await store.add(tenant, key, file, pin)
        if name:
            await store.save(TenantImage(tenant, kind, name, path.name, size, 1))
    return path


async def test_version_1_opens_and_what_cannot_be_read_keeps_its_tenants_images(tmp_path):
    store = TenantImageStore(tmp_path)
    unnamed = await add(store, "shop")
    (store.directory_of("shop") / "template-app.json").write_text(json.dumps(VERSION_1))
    (store.directory_of("shop") / "volume-new.json").write_text(json.dumps(VERSION_1 | {"version": 2}))
    store.load()
    (image,) = store
    template = store.template_of(image)
    assert (image.key, template.user, template.start) == (("shop", "template", "app"), "app", "serve")
    assert (await store.trim(set, 0), unnamed in store.files()) == (0, True)


async def test_trimming_spares_what_is_stored_used_or_pinned_and_the_newest_cache(tmp_path):
    store = TenantImageStore(tmp_path)
    stored, used, pinned, loose = [await add(store, "shop", name) for name in ("app", None, None, None)]
    old, new, others = (
        await add(store, "shop", key="a"),
        await add(store, "shop", key="b"),
        await add(store, "x"),
    )
    os.utime(store.directory_of("shop") / "by-inputs/a", (0, 0), follow_symlinks=False)
    with store.pinning() as pin:
        pin(pinned)
        assert await store.trim(lambda: {used}, 15, "shop") == 20
    assert [path.exists() for path in (loose, old, stored, used, pinned, new, others)] == [False] * 2 + [
        True
    ] * 5
    await store.remove(store.get(ImageKey("shop", "template", "app")))
    await store.trim(set, 0)
    assert [path for path in store.directory.rglob("*") if not path.is_dir()] == []


async def test_five_hundred_idle_templates_keep_no_machine_and_no_snapshot(start_host):
    host = await start_host()
    for number in range(500):
        await add(host.service.local.tenant_images, OWNER.tenant, f"task-{number}")
    await host.restart()
    await host.service.caches.tidy()
    await host.until(lambda: host.service.pools.status()["default"]["settled"])
    assert len(await host.call("template.list")) == 500
    # The pool keeps one machine prepared.
    assert (len(host.machines()), list(host.home.glob("variants/*"))) == (1, [])
    assert (await host.call("create", template="task-499"))["template"] == "task-499"


async def test_a_tenant_whose_templates_stall_leaves_a_slot_to_the_others(start_host, monkeypatch):
    monkeypatch.setattr(variant_pools, "parallel_tasks", lambda: 2)
    host = await start_host()
    for tenant, name in (("greedy", "a"), ("greedy", "b"), (OWNER.tenant, "mine")):
        await add(host.service.local.tenant_images, tenant, name)
    host.world.saves.is_closed = True
    claims = [host.begin("create", Caller("greedy"), template=name) for name in "ab"]
    await host.until(lambda: host.service.local.admission.arriving == 2)
    assert host.service.pools.variants.count("default") == 1
    claims.append(host.begin("create", template="mine"))
    await host.until(lambda: host.service.pools.variants.count("default") == 2)
    host.world.saves.open()
    await asyncio.gather(*claims)


@pytest.mark.parametrize(
    "paths",
    [
        ["data"],
        ["/"],
        ["//"],
        ["/a/../proc/x"],
        ["/etc/"],
        ["/.vmpool"],
        ["/a\n"],
        ["/a", "/a/b"],
        ["/a", "//a/"],
    ],
)
def test_a_volume_needs_a_plain_path_of_its_own(paths):
    with pytest.raises(BadRequest, match="Bad volumes"):
        requests.parse(requests.Create, {"volumes": dict.fromkeys(paths, "prices")})


def unpacked(tmp_path, content, **options):
    (tmp_path / "archive").write_bytes(content)
    (tree := tmp_path / "tree").mkdir()
    unpack_tree(tmp_path / "archive", tree, **options)
    return {str(path.relative_to(tree)): path.read_bytes() for path in tree.rglob("*") if path.is_file()}


def test_a_folder_arrives_whole_less_what_is_ignored(tmp_path):
    files = {
        "a/" + "long" * 40: os.urandom(300_000),
        os.fsdecode(b"\xff"): b"",
        "skip/keep": b"1",
        "skip/x": b"",
    }
    for name, content in files.items():
        (tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "folder" / name).write_bytes(content)
    os.mkfifo(tmp_path / "folder/pipe")
    with pytest.warns(UserWarning, match="Skipped.*pipe"):
        content = b"".join(FolderArchive(str(tmp_path / "folder"), IgnoreFile("skip\n!skip/keep")))
    del files["skip/x"]
    assert unpacked(tmp_path, content) == files


def test_an_archive_as_tar_writes_it_is_taken(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    (tmp_path / "other").hardlink_to(tmp_path / "file")
    with tarfile.open(tmp_path / "made", "w:xz") as archive:
        archive.add(tmp_path / "file", "./no/parents")
        archive.add(tmp_path / "other", "./linked")
        archive.addfile(tarfile.TarInfo("no/parents"))
    assert unpacked(tmp_path, (tmp_path / "made").read_bytes()) == {"no/parents": b"", "linked": b"old"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:1024],
        lambda whole: whole[:1100],
        lambda whole: whole[:1024] + b"?" + whole[1025:],
        lambda whole: gzip.compress(whole)[:-4],
    ],
    ids=["between entries", "in a header", "a changed header", "before the checksum"],
)
def test_a_damaged_archive_never_passes_for_a_smaller_one(tmp_path, damage):
    whole = layer(tmp_path / "made", {"a": b"1", "b": b"2"}).read_bytes()
    with pytest.raises(ValueError, match="damaged"):
        unpacked(tmp_path, damage(whole))


def test_empty_entries_count_towards_an_archives_size(tmp_path):
    with pytest.raises(TooLarge):
        unpacked(tmp_path, layer(tmp_path / "made", {"a/b/c": b""}).read_bytes(), most_bytes=8192)
