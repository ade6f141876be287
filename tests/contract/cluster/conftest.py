import pytest

from tests.support.cluster import Cluster
from vmpool.client.call import raw


@pytest.fixture(scope="package")
def shared_trio(runtime, daemon, tmp_path_factory):
    cluster = Cluster(runtime, daemon, tmp_path_factory)
    try:
        extra = {"extra": {"min_ready": 0, "max_ready": 0}}
        cluster.add("a").start(), cluster.add("b").start(), cluster.add("c", {"default": {}, **extra}).start()
        cluster.wait_until_whole()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def trio(shared_trio):
    """For tests that leave every node running. Only `c` has the pool `extra`."""
    yield shared_trio
    for node in shared_trio.nodes:
        with node.client() as client:
            client._transport.send(raw("drain", cancel=True))
    with shared_trio.nodes[0].client() as client:
        for left in client.list():
            left.kill()


@pytest.fixture
def make_cluster(runtime, daemon, tmp_path_factory):
    made = []

    def make(*nats_options):
        made.append(Cluster(runtime, daemon, tmp_path_factory, *nats_options))
        return made[-1]

    yield make
    for cluster in made:
        cluster.stop()


@pytest.fixture
def small_cluster(make_cluster, add_small_template):
    """Two nodes whose snapshots are quick to send."""
    cluster = make_cluster()
    for name in "ab":
        add_small_template((node := cluster.add(name, {"default": {"template": "small"}})).home)
        node.start()
    return cluster
