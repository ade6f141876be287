"""Bundles between two image caches, with lines of text for images."""

import io
import json
import os
import platform
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from vmpool import BadRequest
from vmpool.building.bundles import export_bundle, import_bundle
from vmpool.building.tree_archive import unpack_tree
from vmpool.images import kernel, rootfs
from vmpool.images.cache import Artifact
from vmpool.images.store import ImageStore

VERSION_1 = Path(__file__).parent / "stored/bundle-1"
"""The members of a bundle that the first release exported."""


class Lines(list):
    say = list.append


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("VMPOOL_CACHE", str(tmp_path / "cache"))
    made = ImageStore(tmp_path / "home")
    with made.locked(None):
        yield made


def change_keys(monkeypatch, kernel_key, template_key):
    def guest_kernel(docker):
        return Artifact("docker-kernel" if docker else "kernel", kernel_key, "guest kernel")

    def template_image(name):
        return Artifact(f"template-{name}", template_key, f"template `{name}`")

    monkeypatch.setattr(kernel, "guest_kernel", guest_kernel)
    monkeypatch.setattr(rootfs, "template_image", template_image)


@pytest.fixture
def old_bundle(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    # The agent's key depends on the machine, and would stay cached for later tests.
    monkeypatch.setattr(rootfs, "agent_parts", list)
    with tarfile.open(tmp_path / "old.tar", "w") as bundle:
        for member in VERSION_1.iterdir():
            bundle.add(member, member.name)
    return tmp_path / "old.tar"


def test_version_1_imports_whole_where_the_recipes_are_the_same(store, old_bundle, monkeypatch):
    items = json.loads((VERSION_1 / "vmpool-bundle.json").read_text())["items"]
    keys = {item["name"]: item.get("key") for item in items}
    change_keys(monkeypatch, keys["kernel"], keys["python"])
    assert import_bundle(store, old_bundle, Lines()) == ["app"]
    assert (kernel.guest_kernel(False).require() / "kernel").read_text() == "Stands for the kernel.\n"
    assert Path(store.templates.find("python").image).read_text() == "Stands for the built-in template.\n"


def test_version_1_gives_its_own_templates_and_names_the_outdated_rest(store, old_bundle, monkeypatch):
    change_keys(monkeypatch, "newer", "newer")
    said = Lines()
    assert import_bundle(store, old_bundle, said) == ["app"]
    template = store.templates.find("app")
    assert (template.start, Path(template.image).read_text()) == ("serve", "Stands for the template.\n")
    skipped = [line.partition(":")[0] for line in said if "skipped" in line]
    assert skipped == ["template `python`", "guest kernel"]
    assert not kernel.guest_kernel(False).path.exists()


def build_python_template(text, built_at):
    artifact = replace(rootfs.template_image("python"), needs_mib=0)
    artifact.outdate()
    directory = artifact.ensure(Lines(), lambda output, _: (output / rootfs.IMAGE).write_text(text))
    os.utime(directory, (built_at, built_at))


def test_a_bundle_with_nothing_for_this_version_is_refused(store, tmp_path, monkeypatch):
    build_python_template("image", 1000)
    export_bundle(store, ["python"], False, tmp_path / "bundle")
    change_keys(monkeypatch, "newer", "newer")
    with pytest.raises(BadRequest, match="another version of vmpool: template `python`"):
        import_bundle(store, tmp_path / "bundle", Lines())


def test_a_newer_build_replaces_the_hosts_and_an_older_or_damaged_one_does_not(store, tmp_path, monkeypatch):
    def image_after(name):
        import_bundle(store, tmp_path / name, Lines())
        image = Path(store.templates.find("python").image)
        return image.read_text(), image.stat().st_mtime

    for name, built_at in (("first", 1000), ("patched", 2000)):
        build_python_template(f"the {name} image", built_at)
        export_bundle(store, ["python"], False, tmp_path / name)
    (tmp_path / "damaged").write_bytes(
        (tmp_path / "patched").read_bytes().replace(b"the patched", b"the botched")
    )
    monkeypatch.setenv("VMPOOL_CACHE", str(tmp_path / "other-cache"))
    assert image_after("first") == ("the first image", 1000)
    with pytest.raises(BadRequest, match="wrong checksum"):
        image_after("damaged")
    rootfs.template_image("python").ensure(Lines(), lambda *_: pytest.fail("it was left outdated"))
    assert (
        image_after("patched")
        == image_after("first")
        == image_after("patched")
        == ("the patched image", 2000)
    )
    assert len(rootfs.template_image("python").generations) == 2


def entry(name, kind=tarfile.REGTYPE, **fields):
    member = tarfile.TarInfo(name)
    member.type = kind
    for field, value in fields.items():
        setattr(member, field, value)
    return member


def unpack(tmp_path, members):
    with tarfile.open(tmp_path / "tree.tar", "w") as archive:
        for member in members:
            archive.addfile(member, io.BytesIO())
    (tmp_path / "tree").mkdir()
    unpack_tree(tmp_path / "tree.tar", tmp_path / "tree")


@pytest.mark.parametrize(
    "members",
    [
        [entry("../outside")],
        [entry("link", tarfile.SYMTYPE, linkname=".."), entry("link/outside")],
        [entry("link", tarfile.SYMTYPE, linkname="../outside"), entry("link")],
        [entry("..", tarfile.DIRTYPE), entry("../outside")],
        [entry("device", tarfile.CHRTYPE)],
    ],
    ids=["parent", "under a link", "over a link", "parent as a directory", "device"],
)
def test_an_agents_tree_cannot_write_outside_its_directory(tmp_path, members):
    with pytest.raises(ValueError, match=r"out of place|is not a file"):
        unpack(tmp_path, members)
    assert not (tmp_path / "outside").exists()


def test_an_agents_tree_gets_no_setuid_program(tmp_path):
    unpack(tmp_path, [entry("program", mode=0o6777)])
    assert (tmp_path / "tree/program").stat().st_mode & 0o7777 == 0o755
