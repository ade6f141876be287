"""The cache, the kernel's options, and downloads from a release server on loopback."""

import functools
import hashlib
import http.server
import io
import platform
import tarfile
import threading

import pytest

from vmpool import HostError
from vmpool.config import Config
from vmpool.images import kernel
from vmpool.images.cache import Artifact
from vmpool.runtimes.firecracker import release as firecracker_release
from vmpool.runtimes.gvisor import release as gvisor_release

ARCH = platform.machine()


class Lines(list):
    say = list.append

    def tick(self, detail):
        pass


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VMPOOL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts an archive on the release server, and gives its path."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)

    def publish(name, members):
        (tmp_path / name).parent.mkdir(parents=True)
        with tarfile.open(tmp_path / name, "w:gz") as archive:
            for member in map(tarfile.TarInfo, members):
                member.size = len(member.name)
                archive.addfile(member, io.BytesIO(member.name.encode()))
        return tmp_path / name

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(firecracker_release, "FIRECRACKER_RELEASES", url)
        monkeypatch.setattr(gvisor_release, "GVISOR_RELEASES", url)
        yield publish
        server.shutdown()


def test_an_interrupted_build_leaves_nothing_and_a_finished_one_is_not_repeated(cache):
    def interrupted(output, _):
        (output / "half").touch()
        raise KeyboardInterrupt

    thing = Artifact("thing", "key", "thing")
    with pytest.raises(KeyboardInterrupt):
        thing.ensure(Lines(), interrupted)
    with pytest.raises(HostError, match="Run `vmpool setup`"):
        thing.require()
    (cache / ".thing.partial/output/of-a-killed-build").mkdir(parents=True)
    thing.ensure(Lines(), lambda output, _: (output / "whole").touch())
    assert [path.name for path in thing.ensure(Lines(), interrupted).iterdir()] == ["whole"]


def test_firecracker_is_taken_only_with_the_pinned_checksum(publish, monkeypatch):
    suffix = f"-{firecracker_release.FIRECRACKER_VERSION}-{ARCH}"
    programs = [f"release{suffix}/{name}{suffix}" for name in ("firecracker", "jailer")]
    archive = publish(
        f"{firecracker_release.FIRECRACKER_VERSION}/firecracker{suffix}.tgz",
        [*programs, f"{programs[0]}.debug"],
    )
    with pytest.raises(HostError, match="wrong sha256 checksum"):
        firecracker_release.fetch_firecracker(Config(), Lines())
    monkeypatch.setitem(
        firecracker_release.FIRECRACKER_SHA256, ARCH, hashlib.sha256(archive.read_bytes()).hexdigest()
    )
    firecracker_release.fetch_firecracker(Config(), Lines())
    assert [path.read_text() for path in firecracker_release.find_firecracker(Config())] == programs


@pytest.mark.parametrize("pinned", [True, False])
def test_gvisor_is_taken_only_with_the_pinned_checksum_or_else_the_published_one(
    publish, cache, monkeypatch, pinned
):
    members = ["runsc", "gvisor-bin/helper", "../../escaped"]
    archive = publish(f"{gvisor_release.GVISOR_VERSION}.0/{ARCH}/gvisor.tar.bz2", members)
    right, wrong = hashlib.sha512(archive.read_bytes()).hexdigest(), "0" * 128

    def fetch(trusted, other):
        monkeypatch.setattr(gvisor_release, "GVISOR_SHA512", {ARCH: trusted} if pinned else {})
        archive.with_suffix(".bz2.sha512").write_text(f"{other if pinned else trusted}  gvisor.tar.bz2\n")
        gvisor_release.fetch_runsc(Config(), Lines())

    with pytest.raises(HostError, match="wrong sha512 checksum"):
        fetch(wrong, right)
    fetch(right, wrong)
    assert (
        gvisor_release.find_runsc(Config()).parent / "gvisor-bin/helper"
    ).read_text() == "gvisor-bin/helper"
    assert list(cache.parent.rglob("escaped")) == []


def test_where_gvisor_cannot_be_reached_setup_takes_debians_and_says_so(publish, monkeypatch):
    def unpack(tree, *_):
        (tree / "usr/bin").mkdir(parents=True)
        (tree / "usr/bin/runsc").write_text("Debian's")

    monkeypatch.setattr(gvisor_release, "debian_tree", unpack)
    said = Lines()
    gvisor_release.fetch_runsc(Config(), said)
    assert gvisor_release.find_runsc(Config()).read_text() == "Debian's"
    assert "(HTTP 404). Taking the older runsc of Debian trixie" in " ".join(said)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_a_kernel_that_lost_a_defence_is_refused(machine):
    wanted = kernel.wanted_options(machine)
    assert (wanted["CONFIG_MODULES"], wanted["CONFIG_STACKPROTECTOR_STRONG"]) == ("n", "y")
    text = "".join(f"{name}={value}\n" for name, value in wanted.items() if value != "n")
    kernel.check_options(wanted, text)
    with pytest.raises(HostError, match="lost CONFIG_STACKPROTECTOR_STRONG=y"):
        kernel.check_options(wanted, text.replace("CONFIG_STACKPROTECTOR_STRONG=y\n", ""))
