"""What nodes share through NATS: quotas, tokens, snapshots and templates."""

import json
import time

import pytest
import trustme

from tests.support.cluster import create_on, nats_error, states
from tests.support.daemon import wait_until
from tests.support.guest import value_of
from tests.support.images import build
from vmpool import AtCapacity, BadRequest
from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow


def refusal_of(work):
    try:
        work()
    except AtCapacity as error:
        return error.reason
    return None


def test_a_claim_goes_to_a_ready_clone_or_else_to_room_and_quotas_count_every_node(make_cluster):
    cluster = make_cluster()
    tenants = {"few": {"max_sandboxes": 2}, "slow": {"requests_per_s": 2}}
    empty = {"default": {"min_ready": 0, "max_ready": 0}}
    a = cluster.add("a", empty, limits={"max_sandboxes": 2}).start()
    b = cluster.add("b", tenants=tenants, limits={"max_sandboxes": 2}).start()
    with a.client(a.token("--tenant", "few")) as few, a.client() as admin:
        assert few.status()["quota"]["max_sandboxes"] == 2
        first = few.create()
        assert first.node == "b"
        second = few.create()

        def only_the_quota_stops_it():
            return refusal_of(lambda: few.create().kill()) == "quota"

        wait_until(only_the_quota_stops_it)
        others = [admin.create() for _ in range(2)]
        assert sorted(box.node for box in (first, second, *others)) == ["a", "a", "b", "b"]
        assert refusal_of(admin.create) == "host_full"
        first.kill()
        wait_until(lambda: not refusal_of(few.create))
        second.pause()
        wait_until(lambda: few.status()["stored_bytes"])
    with a.client(token := a.token("--tenant", "slow")) as on_a, b.client(token) as on_b:
        began, served = time.monotonic(), 0
        while (spent_s := time.monotonic() - began) < 6:
            served += sum(not refusal_of(client.status) for client in (on_a, on_b))
            time.sleep(0.02)
    # Each node has a burst of its own, and may take one call before it hears of the other's.
    assert served <= 2 * spent_s + 2 * 3


def test_a_token_works_everywhere_at_once_and_nats_can_neither_read_nor_forge_one(trio):
    a, b, c = trio.nodes
    with a.client(a.token("--tenant", "tenant-in-plain-sight")) as maker:
        for number in range(20):
            with b.remote(minted := maker.create_token(labels={"user": str(number)})) as client:
                assert client.status()["tenant"] == "tenant-in-plain-sight"
    with c.client() as client:
        client.revoke_token(minted)
    wait_until(lambda: a.cli("status", env=a.env | {"VMPOOL_TOKEN": minted}).returncode)
    assert b.cli("token", "create", "taken").returncode == 0
    assert "exists" in c.cli("token", "create", "taken").stderr
    assert trio.nats.holds(b"token.")
    assert not trio.nats.holds(b"plain-sight")

    async def move_a_record(stream):
        bucket = await stream.key_value("vmpool_tokens")
        real = next(key for key in await bucket.keys() if key.startswith("token."))
        await bucket.put(f"revoked.{real.partition('.')[2]}", (await bucket.get(real)).value)

    before = a.cli("token", "list").stdout
    trio.nats.use(move_a_record)
    assert a.cli("token", "list").stdout == before
    assert "cannot open" in a.log()


def test_a_sandbox_starts_from_a_snapshot_that_another_node_saved(small_cluster):
    a, b = (cluster := small_cluster).nodes
    token = a.token("--allow-list", "--tenant", "shop")

    def has_its_state(box):
        return (value_of(box, "kept"), box.read_file("file")) == ("42", b"mine")

    def starts_on(client, name):
        time.sleep(SCALE)
        with client.create(snapshot="base") as box:
            assert has_its_state(box)
            return box.node == name

    with b.client(token) as client, b.client(b.token()) as stranger:
        box = client.get(create_on(a, token, env={"HIDDEN": "value-in-plain-sight"}))
        value_of(box, "kept = 42")
        box.write_file("file", "mine")
        size = box.snapshot("base").size
        # Until its files have come, the node that saved it serves the claim.
        wait_until(lambda: starts_on(client, "b"), 120)
        assert ([found.name for found in client.list_snapshots()], client.status()["stored_bytes"]) == (
            ["base"],
            size,
        )
        with pytest.raises(BadRequest, match="already"):
            client.get(create_on(b, token)).snapshot("base")
        with pytest.raises(BadRequest, match="no snapshot"):
            stranger.create(snapshot="base")
    assert not cluster.nats.holds(b"plain-sight")
    a.stop()
    warm = cluster.add("warm", {"default": {"template": "small"}, "base": {"snapshot": "shop/base"}}).start()
    token = b.token("--tenant", "shop", "--pool", "default", "--pool", "base", "--allow-list")
    with warm.client(token) as client, b.client(token) as on_b:
        copy = client.create("base")
        assert has_its_state(copy)
        copy.pause()
        assert (copy.node, value_of(copy, "import os; os.environ['HIDDEN']")) == (
            "warm",
            "'value-in-plain-sight'",
        )
        with pytest.raises(BadRequest, match="a pool of warm"):
            on_b.remove_snapshot("base")
        del warm.settings["pools"]["base"]
        assert warm.reconfigure(warm.settings).returncode == 0
        wait_until(lambda: b.cli("snapshot", "remove", "shop/base").returncode == 0)
        assert client.list_snapshots() == []
    a.start()
    wait_until(lambda: not any(list(node.home.glob("saved/snapshot-*")) for node in cluster.nodes))


def test_snapshots_that_got_one_name_while_nats_was_away_are_both_kept(small_cluster):
    nodes = (cluster := small_cluster).nodes
    cluster.nats.stop()
    for node in nodes:
        with node.client() as client:
            box = client.get(create_on(node))
            box.write_file("from", node.name)
            box.snapshot("same")
    cluster.nats.start()
    with nodes[0].client() as client:
        wait_until(lambda: len(client.list_snapshots()) == 2)
        names = sorted(found.name for found in client.list_snapshots())
        assert [name[:5] for name in names] == ["same", "same-"]
        assert {client.create(snapshot=name).read_file("from") for name in names} == {b"a", b"b"}


def test_a_template_reaches_every_node_and_so_do_its_changes(make_cluster, add_small_template, tmp_path):
    cluster, file = make_cluster(), tmp_path / "Containerfile"
    a = cluster.add("a")

    def build_version(node, number):
        file.write_text(f"FROM template://small\nRUN echo {number} >/version")
        build(node, "-f", file)

    def names_on(node):
        return {found["name"] for found in json.loads(node.cli("template", "list", "--json").stdout)}

    add_small_template(a.home)
    build_version(a.start(), 1)
    b = cluster.add("b").start()
    wait_until(lambda: {"small", "own"} <= names_on(b))
    with b.client() as here, a.client() as there:
        (box := here.create(template="own", disk_mib=64)).pause()
        assert (box.node, there.get(box.id).run_command("cat /version").stdout) == ("b", "1\n")
        box.kill()

    async def damage_all(stream):
        store = await stream.object_store("vmpool_pieces")
        for info in await store.list(ignore_deletes=True):
            await store.put(info.name, b"forged")

    cluster.nats.use(damage_all)
    user = cluster.add("user", {"default": {}, "own": {"template": "own"}})
    assert "Cannot fetch the template `own`" in user.cli("serve").stderr
    build_version(b, 2)
    wait_until(lambda: "`own` from the cluster" in a.log())
    with user.start().client() as client:
        assert client.run_code("cat /version", "bash", pool="own").stdout == "2\n"
        build_version(a, 3)
        wait_until(lambda: client.run_code("cat /version", "bash", pool="own").stdout == "3\n", 60)
    assert a.cli("template", "remove", "own").returncode == 0
    wait_until(lambda: "own" not in names_on(b))
    assert "own" in names_on(user) - names_on(a)


def test_nats_can_ask_for_tls_and_a_login(make_cluster, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "own.pem"
    )
    cluster = make_cluster("--tls", "--tlscert", pem, "--tlskey", pem, "--user", "pool", "--pass", "a:b c")
    (tmp_path / "login").write_text("pool:wrong")
    settings = {"nats_login_file": str(tmp_path / "login"), "nats_ca_file": str(tmp_path / "ca.pem")}
    node = cluster.add("a", cluster={"nats": [cluster.nats.url.replace("nats:", "tls:")], **settings}).start()
    assert "authorization" in nats_error(node).lower()
    with node.client() as client:
        assert client.run_code("6 * 7").value == "42"
    (tmp_path / "login").write_bytes("\ufeffpool:a:b c\r\n".encode())
    node.leave()
    assert (nats_error(node.start()), states(node)) == (None, {"a": "serving"})
