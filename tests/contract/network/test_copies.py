"""The network of a sandbox that is forked or paused."""

import json

import pytest

from tests.contract.network.test_ports import get, serve
from tests.support.fetching import denied, fetched, teach_to_connect
from tests.support.guest import error_of, output_of, value_of
from tests.support.world import NAMED_PRIVATE

pytestmark = pytest.mark.slow


@pytest.mark.lab
def test_a_fork_has_its_parents_rules_and_none_of_its_connections_or_urls(online, client):
    with client.create(allow=["allowed.test", "api.test"]) as parent:
        teach_to_connect(parent)
        value_of(parent, "way = greeted('allowed.test')")
        url = serve(parent)
        with parent.fork()[0] as child:
            assert error_of(child, "way.recv(1)").name == "ConnectionResetError"
            assert value_of(parent, "way.sendall(b'still'); way.recv(9)") == "b'still'"
            assert denied(child, "http://index.test/") == ["index.test"]
            assert "Bearer ***" in output_of(
                child, 'curl -sH "Authorization: Bearer $API_TOKEN" https://api.test/echo'
            )
            assert child.url(8000) != url
            assert get(online, child.url(8000)).status == get(online, url).status == 200


@pytest.mark.lab
def test_a_connection_that_a_fork_makes_the_moment_it_runs_is_served(client):
    dial_when_forked = f"""
import socket, threading, time
def dial(name=socket.gethostname()):
    global way
    while socket.gethostname() == name:
        time.sleep(0.001)
    way = greeted("{NAMED_PRIVATE}")
(dialler := threading.Thread(target=dial)).start()
"""
    with client.create(allow=[NAMED_PRIVATE]) as parent:
        teach_to_connect(parent)
        value_of(parent, dial_when_forked)
        with parent.fork()[0] as child:
            assert value_of(child, "dialler.join(); way.sendall(b'early'); way.recv(9)") == "b'early'"


def test_a_visitor_resumes_a_paused_sandbox_which_is_held_to_its_pool_as_it_now_is(make_daemon, world):
    pool = {"allow": ["*.test"], "secrets": ["api-token"], "min_ready": 0}
    daemon = make_daemon({"default": pool}, world.host, **world.settings()).start()
    with daemon.client() as client:
        box = client.create()
        url, revoked = serve(box), box.url(8001)
        box.pause()
        box.set_network(deny=["other.test"])
        box.revoke_url(8001)
        daemon.stop()
        with daemon.editing_config() as settings:
            del settings["pools"]["default"]["secrets"]
            settings["pools"]["default"]["deny"] = ["index.test"]
        daemon.start()
        assert (get(daemon, revoked).status, client.get(box.id).paused) == (404, True)
        assert json.load(get(daemon, f"{url}/page"))["path"] == "/page"
        for host in ("other.test", "index.test"):
            assert denied(box, f"http://{host}/") == [host]
        box.write_file("ca.pem", world.ca_file.read_bytes())
        header = "Authorization: vmpool-api-token-placeholder"
        assert header in fetched(box, "--cacert", "ca.pem", "-H", header, "https://api.test/echo")


def test_a_sandbox_from_a_snapshot_inherits_each_list_of_rules_by_itself(client):
    with client.create(allow=["allowed.test", "index.test"], deny=["index.test"]) as model:
        model.snapshot("ruled")
    with client.create(snapshot="ruled", deny=[]) as box:
        assert fetched(box, "http://allowed.test/") == "this is allowed.test"
        assert denied(box, "http://a.wild.test/") == ["a.wild.test"]
    with client.create(snapshot="ruled", allow=["index.test"]) as box:
        assert denied(box, "http://index.test/") == ["index.test"]
    client.remove_snapshot("ruled")
