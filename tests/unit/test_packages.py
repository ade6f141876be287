"""The remedy for a missing program, on each family of distributions."""

import platform

import pytest

from vmpool import HostError
from vmpool.host import programs


@pytest.fixture
def remedy_on(monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "SEARCH_PATH", str(tmp_path))

    def remedy(name, like, *missing):
        monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": name, "ID_LIKE": like})
        with pytest.raises(HostError, match=f"^This host lacks {', '.join(missing)}. ") as caught:
            programs.require_programs(*missing)
        return str(caught.value)

    return remedy


@pytest.mark.parametrize(
    ("name", "like", "expected"),
    [
        ("debian", "", "`apt-get install nftables xz-utils`"),
        ("linuxmint", "ubuntu", "`apt-get install nftables xz-utils`"),
        ("fedora", "", "`dnf install nftables xz`"),
        ("rocky", "rhel centos fedora", "`dnf install nftables xz`"),
        ("amzn", "fedora", "`dnf install nftables xz`"),
        ("opensuse-leap", "suse opensuse", "`zypper install nftables xz`"),
        ("sles", "", "`zypper install nftables xz`"),
        ("arch", "", "`pacman -S nftables xz`"),
        ("gentoo", "", "your distribution's packages for nftables xz"),
    ],
)
def test_each_family_gets_its_own_command(remedy_on, name, like, expected):
    assert expected in remedy_on(name, like, "nft", "xz")


def test_where_mmdebstrap_cannot_be_had_the_remedy_is_a_bundle(remedy_on):
    assert "`apt-get install gcc mmdebstrap`" in remedy_on("ubuntu", "debian", "mmdebstrap", "gcc")
    remedy = remedy_on("fedora", "", "mmdebstrap", "gcc")
    assert "vmpool template import" in remedy
    assert " install " not in remedy
