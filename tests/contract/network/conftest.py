import pytest

from tests.support.daemon import Daemon, settings_for, share_snapshots
from tests.support.world import NAMED_PRIVATE, World

LISTED = [
    "allowed.test",
    "*.wild.test",
    "ports.test:8080",
    "@trouble",
    "@credentialed",
    *(f"{name}.test" for name in ("index", "six", "mixed", "missing", "internal")),
    NAMED_PRIVATE,
]
HOSTS = {
    "trouble": ["private.test", "loopback.test", "mapped.test", "host.test"],
    "credentialed": ["git.test", "api.test", "forged.test"],
}
POOLS = {
    "closed": {},
    "default": {"allow": LISTED, "deny": ["bad.wild.test"], "secrets": ["api-token"]},
    "public": {"allow": ["*"], "deny": ["*:8080"], "max_connections": 8, "bandwidth_mib_s": 1},
}


@pytest.fixture(scope="package")
def lasting_world(tmp_path_factory):
    made = World(tmp_path_factory.mktemp("world"))
    yield made
    made.close()


@pytest.fixture
def world(lasting_world):
    lasting_world.forget()
    return lasting_world


@pytest.fixture(scope="package")
def online(runtime, lasting_world, tmp_path_factory, daemon):
    """A daemon in the world's namespace."""
    pools = {name: {**pool, "min_ready": 0, "max_ready": 0} for name, pool in POOLS.items()}
    sections = {
        "hosts": HOSTS,
        "server": {"listen": "0.0.0.0:7420", "behind_proxy": True, "accept_known_holes": True},
        **lasting_world.settings(),
    }
    home = tmp_path_factory.mktemp("online")
    share_snapshots(daemon.home, home)
    made = Daemon(home, settings_for(runtime, pools, **sections), lasting_world.host)
    try:
        yield made.start("--verbose")
    finally:
        made.stop()


@pytest.fixture
def client(online):
    with online.client() as connected:
        yield connected
