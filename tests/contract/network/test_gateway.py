"""The gateway as a process: its confinement, its death, and guests that abuse it."""

import os
import signal
from pathlib import Path

import pytest

from tests.contract.network.test_ports import get, serve
from tests.support.daemon import settings_for, wait_until
from tests.support.fetching import curl, denied, fetched, teach_to_connect
from tests.support.guest import error_of, output_of, value_of
from tests.support.world import SERVER
from vmpool.deadlines import SCALE
from vmpool.runtimes.firecracker import network

pytestmark = pytest.mark.slow


def status_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def test_the_gateway_has_no_privilege_and_keeps_nothing_of_an_ended_sandbox(online, client):
    with client.create() as box:
        box.url(8000)
    pid = online.gateway_pid()
    status = status_of(pid)
    assert "0" not in status["Uid"] + status["Gid"] + status["Groups"]
    assert (int(status["CapPrm"][0], 16), status["NoNewPrivs"]) == (0, ["1"])
    before = descriptors(pid)
    with client.create() as box:
        teach_to_connect(box)
        value_of(box, "held = [greeted('allowed.test'), connect('api.test', 443)]")
        stream = get(online, f"{serve(box)}/stream")
        assert stream.readline()
        assert descriptors(pid) > before
    wait_until(lambda: descriptors(pid) <= before)


def test_traffic_is_blocked_while_the_gateway_is_down_and_flows_when_it_is_back(online, client, world):
    with client.create(allow=["allowed.test"]) as box:
        teach_to_connect(box)
        value_of(box, "way = greeted('allowed.test')")
        url, pid = serve(box), online.gateway_pid()
        world.forget()
        os.kill(pid, signal.SIGSTOP)
        try:
            assert curl(box, "--max-time", "1", "http://allowed.test/").exit_code != 0
            assert world.connections == []
        finally:
            os.kill(pid, signal.SIGKILL)
        assert box.run_code("assert way.recv(1)").error.name != "Timeout"
        wait_until(lambda: get(online, url).status == 200)
        assert fetched(box, "http://allowed.test/") == "this is allowed.test"
        assert denied(box, "http://index.test/") == ["index.test"]
        assert online.gateway_pid() != pid


def test_policy_secrets_and_urls_outlive_the_daemon_and_follow_the_pool(make_daemon, world):
    pool = {"allow": ["*.test"], "secrets": ["api-token"]}
    daemon = make_daemon({"default": pool}, world.host, **world.settings()).start()
    with daemon.client() as client:
        box, offline = (
            client.create(allow=["allowed.test", "api.test", "index.test"]),
            client.create(allow=[]),
        )
        url, pid = serve(box), daemon.gateway_pid()
        assert denied(offline, "http://allowed.test/") == ["allowed.test"]
        daemon.crash()
        wait_until(lambda: not Path(f"/proc/{pid}/fd/0").exists())
        with daemon.editing_config() as settings:
            settings["pools"]["default"]["deny"] = ["index.test"]
        daemon.start()
        assert get(daemon, url).status == 200
        assert "Bearer ***" in output_of(
            box, 'curl -sH "Authorization: Bearer $API_TOKEN" https://api.test/echo'
        )
        for host in ("other.test", "index.test"):
            assert denied(box, f"http://{host}/") == [host]
        assert denied(offline, "http://allowed.test/") == ["allowed.test"]


def test_a_reload_applies_policy_and_secrets_and_keeps_what_is_still_allowed(make_daemon, world, runtime):
    daemon = make_daemon({"default": {"allow": ["*.test"]}}, world.host, **world.settings()).start()
    pool = {"allow": ["allowed.test", "api.test", "git.test", "forged.test"], "secrets": ["api-token"]}
    settings = settings_for(runtime, {"default": pool}, **world.settings())
    request = 'curl -sH "Authorization: Bearer $API_TOKEN" https://api.test/echo'
    with daemon.client() as client:
        box, pid = client.create(), daemon.gateway_pid()
        teach_to_connect(box)
        value_of(box, "cut, kept = greeted('other.test'), greeted('allowed.test')")
        assert daemon.reconfigure(settings).returncode == 0
        assert error_of(box, "cut.sendall(b'more'); cut.recv(9)").name == "ConnectionResetError"
        assert denied(box, "http://other.test/") == ["other.test"]
        newer = client.create()
        assert "Bearer ***" in output_of(newer, request)
        (daemon.home / "rotated").write_text("the-rotated-value")
        settings["secrets"]["api-token"]["value_file"] = str(daemon.home / "rotated")
        assert daemon.reconfigure(settings).returncode == 0
        output_of(newer, request)
        assert "Bearer the-rotated-value" in str(world.requests[-1])
        assert value_of(box, "kept.sendall(b'more'); kept.recv(9)") == "b'more'"
        assert daemon.gateway_pid() == pid


def test_a_rule_can_cut_the_network_and_a_new_destination_is_flagged(make_daemon, world):
    sections = {
        "rules": {"unseen": {"events": "unseen_destination", "action": "cut_network"}},
        **world.settings(),
    }
    daemon = make_daemon(
        {"default": {"allow": ["*.test"]}}, world.host, monitor={"learn_sandboxes": 1}, **sections
    )
    with daemon.start().client(daemon.token()) as client:
        first, box = client.create(), client.create()
        for own in (first, box):
            teach_to_connect(own)
            value_of(own, "way = greeted('allowed.test')")
        url = serve(box)
        assert [one["verdict"] for one in daemon.audit("network", sandbox=box.id)] == ["allowed"]
        cell = box.run_code("connect('other.test', 7); way.recv(1)")
        assert cell.error.name in ("ConnectionResetError", "ConnectionRefusedError")
        assert "because it broke the rule `unseen` (unseen_destination: other.test:7)" in " ".join(cell.notes)
        wait_until(lambda: get(daemon, url).status == 404)
        box.snapshot("cut")
        for own in (box, box.fork()[0], client.create(snapshot="cut", allow=["allowed.test"])):
            assert "allowed.test" in denied(own, "http://allowed.test/")
        assert fetched(first, "http://allowed.test/")


def test_a_flood_from_one_sandbox_spares_the_others_and_the_gateways_memory(online, client):
    flood = """
import contextlib, random
noise, held = random.Random(0), []
for number in range(600):
    with contextlib.suppress(OSError):
        connect(f"name-{number}.test", 80).close()
    with contextlib.suppress(OSError), connect("api.test", 443) as way:
        way.sendall(noise.choice([b"\\x16\\x03\\x01", b"GET ", b""]) + noise.randbytes(noise.randrange(2000)))
# These send and never read.
for _ in range(100):
    held.append(greeted("allowed.test"))
    held[-1].setblocking(False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(8):
            held[-1].send(bytes(1 << 17))
"""
    with client.create() as box, client.create() as other:
        teach_to_connect(box)
        pid = online.gateway_pid()
        cell = box.run_code(flood, timeout_s=120 * SCALE)
        assert (cell.error, len(cell.denied)) == (None, 20)
        assert fetched(other, "http://allowed.test/") == "this is allowed.test"
        assert int(status_of(pid)["VmHWM"][0]) < 160 << 10
    assert online.gateway_pid() == pid


@pytest.mark.gvisor
def test_root_that_garbles_its_tunnel_harms_only_its_own_connections(online, box):
    teach_to_connect(box)
    value_of(box, "way = greeted('allowed.test')")
    pid = online.gateway_pid()
    output_of(box, "head -c 100000 /dev/urandom >/.vmpool/tunnel/from-guest", user="root")
    assert error_of(box, "way.recv(1)").name == "ConnectionResetError"
    assert fetched(box, "http://allowed.test/") == "this is allowed.test"
    assert online.gateway_pid() == pid


@pytest.mark.gvisor
def test_a_visitor_wakes_a_halted_sandbox(online, box):
    url, record = box.url(8000), online.record_of(box)
    wait_until(lambda: (status_of(record["pid"])["State"][0] == "T") == record["spins"])
    assert get(online, url).read().startswith(b"Nothing listens")


@pytest.mark.lab
@pytest.mark.firecracker
def test_only_tcp_and_dns_from_the_guests_own_address_pass_the_tap(box, world):
    probe = f"""
import socket
def ask(source, server, name):
    with socket.socket(type=socket.SOCK_DGRAM) as way:
        way.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        way.bind((source, 0))
        way.connect((server, 53))
        labels = b"".join(bytes([len(part)]) + part.encode() for part in name.split("."))
        way.send(b"id\\1\\0\\0\\1" + bytes(6) + labels + b"\\0\\0\\1\\0\\1")
        try:
            return source == {network.GUEST_ADDRESS!r} and way.recv(512)[:2]
        except OSError as error:
            return error.strerror
print(ask("192.168.241.77", {network.TAP_ADDRESS!r}, "spoofed.wild.test"))
print(ask({network.GUEST_ADDRESS!r}, {SERVER!r}, "direct.wild.test"))
print(ask({network.GUEST_ADDRESS!r}, {network.TAP_ADDRESS!r}, "honest.wild.test"))
"""
    assert output_of(box, "python3 -IS", stdin=probe, user="root") == "False\nNo route to host\nb'id'\n"
    assert set(world.questions) == {"honest.wild.test"}
    assert box.run_command(f"ping -c 1 {SERVER}").exit_code != 0


@pytest.mark.lab
@pytest.mark.firecracker
def test_the_hosts_firewall_is_neither_touched_nor_in_the_way(client, world):
    strict = "table inet strict { chain forward { type filter hook forward priority 0; policy drop; }; }"
    world.host.run("nft", strict)
    try:
        with client.create() as box:
            assert fetched(box, "http://allowed.test/") == "this is allowed.test"
            assert world.host.run("nft", "list", "tables") == "table inet strict\n"
            assert len(world.host.run("ip", "-brief", "link").splitlines()) == 2
    finally:
        world.host.run("nft", "delete table inet strict")
