"""What NATS refuses or leaves behind, against the real server."""

import asyncio
import os
from contextlib import ExitStack, asynccontextmanager

import pytest

from tests.support.cluster import SECRET, Nats, Relay, create_on, nats_error
from tests.support.daemon import free_port
from vmpool import BadRequest
from vmpool.cluster import nats_connection
from vmpool.cluster.blob_store import BlobStore
from vmpool.cluster.kv_mirror import KvMirror
from vmpool.cluster.nats_connection import NatsConnection, NatsUnavailable
from vmpool.cluster.secret import Secret
from vmpool.config.cluster import ClusterConfig

pytestmark = pytest.mark.slow


@asynccontextmanager
async def connected(url, make_user=BlobStore):
    config = ClusterConfig.model_validate({"nats": url, "secret_file": "/unread"})
    nats = NatsConnection(config, Secret(SECRET, config.name))
    user, staying = make_user(nats), asyncio.create_task(nats.stay_connected())
    try:
        await nats.first_try
        yield nats, user
    finally:
        staying.cancel()
        await asyncio.wait([staying])


@pytest.fixture
def start_nats(tmp_path):
    servers = []

    def start(settings=""):
        (tmp_path / "nats.conf").write_text(settings)
        servers.append(Nats(tmp_path, "-c", tmp_path / "nats.conf").start())
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


async def test_a_closed_port_and_a_missing_permission_are_each_named(start_nats):
    async with connected(f"nats://127.0.0.1:{free_port()}") as (nats, _):
        assert nats.problem == "nothing listens at its address"
    user = "{user: node, password: p, permissions: {publish: {deny: '>'}}}"
    server = start_nats(f"no_auth_user: node\nauthorization {{ users: [{user}] }}")
    async with connected(server.url) as (nats, _):
        assert "permissions violation" in nats.problem


async def test_a_fetch_leaves_no_consumer_and_a_sweep_takes_the_chunks_of_a_cut_upload(start_nats, tmp_path):
    async with connected(start_nats().url) as (_, blobs):
        (tmp_path / "file").write_bytes(content := os.urandom(9 << 20))
        (tmp_path / "there").mkdir()
        listing = await blobs.pack([tmp_path / "file"], tmp_path, sources := {})
        await blobs.send(sources)
        jetstream, stream = blobs._store._js, "OBJ_vmpool_pieces"
        await blobs.receive(listing, tmp_path / "there")
        before = (await jetstream.stream_info(stream)).state
        assert ((tmp_path / "there/file").read_bytes() == content, before.consumer_count) == (True, 0)
        await jetstream.publish("$O.vmpool_pieces.C.cutoff", b"a chunk that no object names")
        blobs.users.append(lambda: sources)
        for left in (1, 0):
            await blobs.sweep()
            assert (await jetstream.stream_info(stream)).state.messages == before.messages + left


def test_a_record_that_nats_would_not_take_is_refused_and_drops_no_connection(make_cluster, tmp_path):
    (tmp_path / "nats.conf").write_text("max_payload: 600000")
    node = make_cluster("-c", tmp_path / "nats.conf").add("a").start()
    labels = {str(number): "\U0001f600" * 1024 for number in range(64)}
    with node.client() as client:
        with pytest.raises(BadRequest, match=r"Bad labels: .* 8 KiB"):
            client.create_token(labels=labels)
        box = client.get(create_on(node, labels=labels, env={"ODD": "\x01" * 90_000}))
        with pytest.raises(BadRequest, match="max_payload"):
            box.snapshot("large")
        assert client.list_snapshots() == []
    assert (nats_error(node), "NATS is away" in node.log()) == (None, False)


@pytest.fixture
def start_relay():
    with ExitStack() as stack:
        yield lambda nats: stack.enter_context(Relay(nats.port))


@pytest.mark.parametrize("stalled", ["the maker", "the checker"])
def test_a_new_token_works_everywhere_at_once_though_a_connection_stalls(make_cluster, start_relay, stalled):
    cluster, idle = make_cluster(), {"default": {"min_ready": 0, "max_ready": 0}}
    relay = start_relay(cluster.nats)
    relayed, direct = cluster.add("a", idle, {"nats": relay.url}).start(), cluster.add("b", idle).start()
    maker, checker = (relayed, direct) if stalled == "the maker" else (direct, relayed)
    with maker.client(maker.token("--tenant", "shop")) as client:
        relay.stall_open_connections()
        with checker.client(client.create_token(labels={"user": "new"})) as user:
            assert user.status()["tenant"] == "shop"
    assert "NATS is away" in relayed.log()


async def test_a_lookup_waits_for_a_new_connection_but_not_through_an_outage(
    start_nats, start_relay, monkeypatch
):
    def table_of(nats):
        return KvMirror(nats, "things")

    relay = start_relay(server := start_nats())
    async with (
        connected(server.url, table_of) as (_, written),
        connected(relay.url, table_of) as (nats, read),
    ):
        relay.stall_open_connections()
        await written.put("new", 1)
        await read.catch_up()
        assert read.records == {}
        await read.catch_up_patiently()
        assert read.records == {"new": 1}

        monkeypatch.setattr(nats_connection, "RECONNECT_S", 0.5)
        server.stop()
        await read.catch_up_patiently()
        with pytest.raises(NatsUnavailable, match="NATS is away"):
            # With no wait at all: a coroutine that yields nothing ends at its first step.
            nats.across_reconnections(lambda: read.put("late", 1)).send(None)
