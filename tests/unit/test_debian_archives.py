"""Which archives and keys a Debian tree is built from, against signed archives on loopback."""

import email.utils
import functools
import hashlib
import http.server
import os
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from vmpool import HostError
from vmpool.images import tools

SUITE = tools.SUITE
ARCHITECTURE = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()


class Lines(list):
    say = list.append

    def tick(self, detail):
        pass


@pytest.fixture(scope="module")
def gpg():
    # Not under pytest's directory, whose path may be too long for the agent's socket.
    with tempfile.TemporaryDirectory() as home:

        def run(*arguments, data=None):
            command = ["gpg", "--homedir", home, "--batch", "--quiet", "--armor", *arguments]
            return subprocess.run(command, input=data, capture_output=True, check=True).stdout

        run("--passphrase=", "--quick-generate-key", "Test archive", "ed25519", "sign", "never")
        yield run
        subprocess.run(["gpgconf", "--homedir", home, "--kill", "gpg-agent"], check=True)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as serving:
        threading.Thread(target=serving.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{serving.server_port}"
        serving.shutdown()


@pytest.fixture
def publish(tmp_path, gpg):
    """Adds a suite to an archive, with one package whose only file holds its version."""

    def add_suite(archive, suite, version):
        top, source = tmp_path / archive, tmp_path / f"source-{suite}"
        index_name = f"main/binary-{ARCHITECTURE}/Packages"
        index = top / "dists" / suite / index_name
        for directory in (source / "DEBIAN", index.parent):
            directory.mkdir(parents=True)
        fields = (
            f"Package: tiny\nVersion: {version}\nArchitecture: all\nMaintainer: tests\nDescription: tiny\n"
        )
        (source / "DEBIAN/control").write_text(fields)
        (source / "version").write_text(version)
        package = top / f"tiny_{version}.deb"
        subprocess.run(["dpkg-deb", "--build", source, package], check=True, capture_output=True)
        digest, size = measure(package)
        index.write_text(f"{fields}Filename: {package.name}\nSize: {size}\nSHA256: {digest}\n")
        digest, size = measure(index)
        release = (
            f"Suite: {suite}\nCodename: {suite}\nDate: {email.utils.formatdate(0, usegmt=True)}\n"
            f"Architectures: {ARCHITECTURE}\nComponents: main\nSHA256:\n {digest} {size} {index_name}\n"
        )
        (top / "dists" / suite / "InRelease").write_bytes(gpg("--clearsign", data=release.encode()))

    return add_suite


def measure(file):
    return hashlib.sha256(file.read_bytes()).hexdigest(), file.stat().st_size


@pytest.fixture
def trust(tmp_path, gpg, monkeypatch):
    """Adds the archives' key to one of the two sets of trusted keys."""

    def add_key(setting):
        (tmp_path / "keys").mkdir()
        (tmp_path / "keys/test.asc").write_bytes(gpg("--export"))
        monkeypatch.setattr(tools, setting, tmp_path / "keys")

    return add_key


def installed_version(tmp_path, mirror, said=None):
    tools.debian_tree(tmp_path / "tree", ["tiny"], "extract", mirror, Lines() if said is None else said)
    return (tmp_path / "tree/version").read_text()


@pytest.mark.parametrize("keys", ["_DEBIAN_KEYS", "_HOST_KEYS"])
@pytest.mark.slow
def test_a_mirrors_security_archive_is_used(tmp_path, server, publish, trust, keys):
    publish("debian", SUITE, "1")
    publish("debian-security", f"{SUITE}-security", "2")
    trust(keys)
    said = Lines()
    assert installed_version(tmp_path, f"{server}/debian/", said) == "2"
    (warning,) = said
    assert f"lacks the fixes in {SUITE}-updates" in warning


def test_an_archive_that_no_trusted_key_signed_is_refused(tmp_path, server, publish):
    publish("debian", SUITE, "1")
    publish("debian-security", f"{SUITE}-security", "2")
    with pytest.raises(HostError, match="mmdebstrap failed"):
        installed_version(tmp_path, f"{server}/debian")
    assert not (tmp_path / "tree/version").exists()


def test_a_sources_list_is_taken_as_it_is(tmp_path, server, publish, trust):
    publish("main", SUITE, "1")
    publish("fixes", f"{SUITE}-security", "2")
    trust("_HOST_KEYS")
    (tmp_path / "own.list").write_text(
        f"deb {server}/main {SUITE} main\ndeb {server}/fixes {SUITE}-security main\n"
    )
    assert installed_version(tmp_path, str(tmp_path / "own.list")) == "2"


def after_the_hook(tree: Path, default: str, mirror: str):
    """Gives the list that the hook makes of one like mmdebstrap's, and its warnings."""
    sources = tree / "etc/apt/sources.list"
    sources.parent.mkdir(parents=True, exist_ok=True)
    sources.write_text(
        f'deb [signed-by="/too/old.gpg"] {default}/debian {SUITE} main\n'
        f'deb [signed-by="/too/old.gpg"] {default}/debian-security {SUITE}-security main\n'
    )
    (tree / "apt.conf").write_text(f'Dir "{tree}";\nAPT::Sandbox::User "root";\n')
    env = os.environ | {"MMDEBSTRAP_APT_CONFIG": str(tree / "apt.conf")}
    done = subprocess.run(
        ["sh", tools._SOURCES_HOOK, tree, mirror], env=env, capture_output=True, text=True, check=True
    )
    return sources.read_text().splitlines(), done.stderr


def test_a_mirror_without_security_fixes_gets_the_default_archives_or_a_warning(tmp_path, server, publish):
    tree, main = tmp_path / "tree", f"deb {server}/mirror {SUITE} main"
    lines, warnings = after_the_hook(tree, server, f"{server}/mirror")
    assert lines == [main]
    assert f"lacks the fixes in {SUITE}-security" in warnings
    publish("debian-security", f"{SUITE}-security", "2")
    security = f"deb {server}/debian-security {SUITE}-security main"
    assert after_the_hook(tree, server, f"{server}/mirror") == ([main, security], "")
    assert after_the_hook(tree, server, "") == ([f"deb {server}/debian {SUITE} main", security], "")
