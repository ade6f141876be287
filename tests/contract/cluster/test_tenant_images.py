"""A tenant's templates and volumes work on every node."""

import e2b
import pytest

from tests.support.cluster import nats_error
from tests.support.daemon import wait_until
from tests.support.e2b import http_to, settings_of
from tests.support.guest import output_of
from tests.support.images import layer
from vmpool import BadRequest, HostError

pytestmark = pytest.mark.slow

POOLS = {"default": {"template": "small", "min_ready": 0, "max_memory_mib": 2048}}


@pytest.fixture
def cluster(make_cluster, add_small_template):
    cluster = make_cluster()
    for name in "ab":
        add_small_template((node := cluster.add(name, POOLS)).home)
        node.start()
    cluster.wait_until_whole()
    return cluster


def images_on(node):
    return len(list(node.home.glob("tenants/*/images/*")))


def test_a_template_and_a_volume_work_through_another_node(cluster, tmp_path):
    first, second = cluster.nodes
    token = first.token("--tenant", "lab", "--allow-build")
    (tmp_path / "prices.csv").write_text("tea,3\n")
    with first.remote(token) as through_first, second.remote(token) as through_second:
        through_first.build_template("task", "FROM template://small\nRUN echo built >/task")
        through_first.create_volume("prices", tmp_path)
        assert [each.name for each in through_second.list_templates()] == ["task"]
        assert through_second.status()["stored_bytes"] == through_first.status()["stored_bytes"] > 0
        assert (images_on(second), cluster.nats.holds(b"tea,3")) == (0, False)
        for node, client, other in (
            (first, through_first, through_second),
            (second, through_second, through_first),
        ):
            box = client.create(template="task", memory_mib=2048, volumes={"/data": "prices"})
            assert (box.node, box.memory_mib) == (node.name, 2048)
            box.write_file("/kept", "mine\n")
            other.get(box.id).pause()
            other.get(box.id).resume()
            assert output_of(box, "cat /task /data/prices.csv /kept") == "built\ntea,3\nmine\n"
            box.kill()


@pytest.mark.gvisor
def test_a_change_on_one_node_holds_on_the_other_at_once(cluster, tmp_path):
    first, second = cluster.nodes
    token = first.token("--tenant", "lab", "--allow-build")
    archive = layer(tmp_path / "archive", {"file": b"data"})
    with first.client(token) as through_first, second.client(token) as through_second:
        for word in ("one", "two"):
            through_first.build_template("task", f"FROM template://small\nENV WORD={word}")
            with through_second.create(template="task") as box:
                assert output_of(box, "echo $WORD") == f"{word}\n"
        through_first.create_volume("prices", archive)
        with pytest.raises(BadRequest, match="already"):
            through_second.create_volume("prices", archive)
        with through_first.create(volumes={"/data": "prices"}) as box:
            box.snapshot("saved")
        through_second.remove_volume("prices")
        with pytest.raises(BadRequest, match="no volume"):
            through_first.create(volumes={"/data": "prices"})
        wait_until(
            lambda: (
                list(second.home.glob("saved/snapshot-*")) or through_second.create(snapshot="saved").kill()
            )
        )
        first.stop()
        assert through_second.create(snapshot="saved").read_file("/data/file") == b"data"
    with second.client(second.token("--tenant", "other", "--allow-build")) as stranger:
        assert stranger.list_templates() == []


@pytest.mark.gvisor
def test_what_was_made_while_nats_was_away_or_that_it_lost_is_shared_later(cluster, tmp_path):
    first, second = cluster.nodes
    archive = layer(tmp_path / "archive", {"file": b"data"})
    with first.client() as through_first, second.client() as through_second:
        through_first.create_volume("before", archive)
        cluster.nats.stop()
        wait_until(lambda: nats_error(first))
        through_first.create_volume("during", archive)
        assert through_first.create(volumes={"/a": "during"}).read_file("/a/file") == b"data"
        with pytest.raises(HostError, match="nothing was removed"):
            through_first.remove_volume("before")
        cluster.nats.forget_all()
        cluster.nats.start()
        cluster.wait_until_whole()
        wait_until(lambda: [each.name for each in through_second.list_volumes()] == ["before", "during"])
        box = through_second.create(volumes={"/a": "before", "/b": "during"})
        assert (box.node, output_of(box, "cat /a/file /b/file")) == ("b", "datadata")


@pytest.mark.gvisor
def test_each_request_of_an_e2b_build_may_come_to_another_node(cluster, tmp_path, monkeypatch):
    first, second = cluster.nodes
    token = first.token("--tenant", "lab", "--allow-build")
    steps = [{"type": "COPY", "args": ["file", "/file", "root"], "filesHash": "abc"}]
    with first.client(token) as client:
        client.build_template("parent", "FROM template://small")
    with http_to(first, X_API_Key=token) as to_first, http_to(second, X_API_Key=token) as to_second:
        made = to_first.post("/v3/templates", json={"name": "task"}).json()
        url = to_second.get(f"/templates/{made['templateID']}/files/abc").json()["url"]
        with http_to(second) as without_key:
            content = layer(tmp_path / "archive", {"file": b"data"}).read_bytes()
            assert without_key.put(url, content=content).status_code == 204
        path = f"/templates/{made['templateID']}/builds/{made['buildID']}"
        assert (
            to_second.post(f"/v2{path}", json={"fromTemplate": "parent", "steps": steps}).status_code == 202
        )
        wait_until(lambda: to_second.get(f"{path}/status").json()["status"] != "building", 60)
    for name, value in settings_of(second, token).items():
        monkeypatch.setenv(name, value)
    assert e2b.Sandbox.create("task").files.read("/file") == "data"
