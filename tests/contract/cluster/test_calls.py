"""Any node takes any request, on any front."""

import errno
import io
import json
import os
import random
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import e2b
import e2b_code_interpreter
import httpx2
import pytest

from tests.contract.e2b.test_ports import SERVER, websocket_to
from tests.support.batches import in_turn, printed
from tests.support.cluster import SECRET, create_on, view_from
from tests.support.daemon import VMPOOL, wait_until
from tests.support.e2b import http_to, settings_of
from tests.support.guest import output_of, running, value_of
from tests.support.mcp import ask, over_http, over_stdio
from vmpool import BadRequest, FileError, NotAllowed, SandboxGone
from vmpool.client.call import raw
from vmpool.cluster import certificates
from vmpool.cluster.secret import Secret
from vmpool.config import split_address
from vmpool.deadlines import SCALE
from vmpool.rpc import wire

pytestmark = pytest.mark.slow


def drain(node):
    with node.client() as client:
        client._transport.send(raw("drain"))


def test_a_sandbox_is_created_on_one_node_and_used_through_the_others(trio):
    a, b, c = trio.nodes
    token, content, heard = c.token("--tenant", "shop"), random.Random(0).randbytes(20 << 20), []
    sandbox_id = create_on(a, token)
    with b.remote(token) as through_b, c.client(token) as through_c:
        box, same = through_b.get(sandbox_id), through_c.get(sandbox_id)
        cell = box.run_code("x = 'Zoë'; print(x); x", on_output=lambda *event: heard.append(event))
        assert (box.node, cell.value, "".join(text for _, text in heard)) == ("a", "'Zoë'", "Zoë\n")
        box.write_file("big", io.BytesIO(content))
        assert same.read_file("big") == content
        with pytest.raises(FileError) as missing:
            box.read_file("none")
        with pytest.raises(FileError, match="Permission"):
            box.write_file("/etc/passwd", content)
        assert missing.value.errno == errno.ENOENT
        job = box.start("cat", stdin=True)
        same.jobs()[0].write("typed", close=True)
        assert job.wait().stdout == "typed"
        (child,) = box.fork()
        box.pause()
        assert (child.node, value_of(child, "x"), value_of(same, "x")) == ("a", "'Zoë'", "'Zoë'")
        box.kill()
        with pytest.raises(SandboxGone) as gone:
            same.run_code("x")
    assert gone.value.reason == "killed"
    (record,) = a.audit("call", sandbox=sandbox_id, method="fork")
    assert (record["tenant"], record["front"], record["via"]) == ("shop", "websocket", "b")


def test_a_callers_rights_are_the_same_through_another_node(trio):
    a, b, _ = trio.nodes
    owner, stranger = a.token("--tenant", "owner"), a.token("--allow-list")
    own, other = create_on(a, owner), create_on(a, owner)
    with b.remote(stranger) as client:
        assert client.list() == []
        for sandbox_id in (own, "sb" + "0" * 8 + "a" * 24, "nonsense"):
            with pytest.raises(SandboxGone, match="There is no sandbox"):
                client.get(sandbox_id)
    with b.remote(owner) as client:
        minted = client.create_token(sandbox=own)
        with pytest.raises(NotAllowed, match="may not list"):
            client.list()
        with pytest.raises(BadRequest, match="timeout_s"):
            client.get(own).run_code("1", timeout_s=-1)
    with b.remote(minted) as client:
        box = client.get(own)
        assert value_of(box, "6 * 7") == "42"
        with pytest.raises(NotAllowed):
            box.extend(60)
        with pytest.raises(SandboxGone):
            client.get(other)
        with pytest.raises(BadRequest, match="does not know"):
            client._transport.send(raw("node.report"))


def test_work_stops_when_its_caller_leaves_or_its_token_is_revoked_on_any_node(trio):
    a, b, c = trio.nodes
    token = b.cli("token", "create", "leaver").stdout.strip()
    with a.client() as direct, b.remote(token) as client, ThreadPoolExecutor() as threads:
        box = direct.get(create_on(a, token))
        with subprocess.Popen([*VMPOOL, "exec", box.id, "sleep", "999"], env=b.env) as caller:
            wait_until(lambda: running(box, "sleep"))
            caller.kill()
        wait_until(lambda: not running(box, "sleep"))
        call = threads.submit(client.get(box.id).run_command, "sleep 999")
        wait_until(lambda: running(box, "sleep"))
        assert c.cli("token", "revoke", "leaver").returncode == 0
        assert isinstance(call.exception(), NotAllowed)
        wait_until(lambda: not running(box, "sleep"))


def test_a_slow_reader_holds_the_sandbox_back_and_fills_no_daemon(trio):
    a, b, _ = trio.nodes
    go_on, sizes = threading.Event(), []
    before = [node.peak_memory_mib() for node in (a, b)]

    def read(_, text):
        go_on.wait()
        sizes.append(len(text))

    with b.client() as client, ThreadPoolExecutor() as threads:
        box = client.get(create_on(a))
        flood = f"head -c {200 << 20} /dev/zero; touch done"
        call = threads.submit(box.run_command, flood, on_output=read, max_output_bytes=0)
        try:
            assert output_of(box, "sleep 3; ls") == ""
        finally:
            go_on.set()
        assert (call.result().exit_code, sum(sizes)) == (0, 200 << 20)
    assert all(node.peak_memory_mib() - was < 64 for node, was in zip((a, b), before, strict=True))


def test_a_claim_goes_to_a_node_that_has_the_pool_and_a_tied_sandbox_ends_with_its_client(trio):
    a, _, c = trio.nodes
    with a.client() as client:
        assert client.run_code("6 * 7", pool="extra").value == "42"
        with pytest.raises(BadRequest, match="no pool"):
            client.create("nowhere")
        assert a.cli("run", "--pool", "extra", "-c", "6 * 7").stdout == "42\n"
        with a.client() as leaving:
            shown = leaving._transport.send(raw("create", pool="extra", tied=True))
            assert (shown["node"], [box.id for box in client.list()][-1]) == ("c", shown["id"])
        wait_until(lambda: client.list() == [])
    assert c.audit("end", sandbox=shown["id"])[0]["why"] == "the client that it belonged to left"


@pytest.mark.parametrize("isolation", ["sandbox", "process"])
def test_a_batch_runs_where_its_pool_is_and_any_node_finds_its_sandboxes_afterwards(trio, isolation):
    first, labels = trio.nodes[0], {"batch": isolation}
    with first.client() as client:
        results = in_turn(client, "print(1)", "print(2)", isolation=isolation, pool="extra", labels=labels)
        assert printed(results) == ["1", "2"]
        wait_until(lambda: not client.list(labels=labels))
        parts = client._transport.send(raw("audit.find", labels=labels))
    assert sum(box["runs"] for part in parts for box in part["sandboxes"]) == 2
    assert first.audit("start", labels=labels) == []


def test_a_repeated_create_finds_its_sandbox_on_another_node(trio):
    token, made = trio.nodes[0].token(), set()
    for node in trio.nodes:
        with http_to(node, X_API_Key=token, Idempotency_Key="once") as http:
            made.add(http.post("/v2/sandboxes", json={}).json()["sandboxID"])
    assert len(made) == 1


async def test_mcp_works_through_any_node_and_only_a_session_must_stay_on_one(trio):
    a, b, _ = trio.nodes
    token = a.token()
    sandbox_id = create_on(a, token)
    for mode, node in (("auto", b), ("legacy", b), ("auto", a)):
        async with over_http(node, token, mode) as client:
            await ask(client, "run_command", command="echo x >>marks", sandbox_id=sandbox_id)
    drain(b)
    async with over_stdio(b, token=token) as client:
        assert "x\nx\nx" in (await ask(client, "read_file", path="marks", sandbox_id=sandbox_id))[0]
        await ask(client, "run_code", code="kept = 42")
        assert await ask(client, "run_code", code="kept") == ["42"]
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    with http_to(a, **headers) as first, http_to(b, **headers) as second:
        opened = first.post("/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
        session, ping = opened.headers["mcp-session-id"], {"jsonrpc": "2.0", "id": 2, "method": "ping"}
        answers = [
            http.post("/mcp", json=ping, headers={"mcp-session-id": session}) for http in (first, second)
        ]
    assert [answer.status_code for answer in answers] == [200, 404]


def test_e2bs_sdk_works_through_a_node_that_runs_nothing(trio, monkeypatch):
    a, b, _ = trio.nodes
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        monkeypatch.delenv(name)
    for name, value in settings_of(b, a.token("--allow-list")).items():
        monkeypatch.setenv(name, value)
    drain(b)
    box = e2b_code_interpreter.Sandbox.create("extra")
    assert box.run_code("import pandas; pandas.DataFrame({'a': [1]})").results[0].data == {"a": [1]}
    box.files.write_files([{"path": name, "data": name * 100_000} for name in "xy"])
    assert [entry.name for entry in box.files.list(".") if entry.name in "xy"] == ["x", "y"]
    handle = box.commands.run("cat", background=True, stdin=True)
    box.commands.send_stdin(handle.pid, "typed")
    assert next(iter(handle))[0] == "typed"
    with pytest.raises(e2b.FileNotFoundException):
        box.files.read("none")
    with pytest.raises(e2b.AuthenticationException):
        box.commands.run("true", user="nobody-here")
    assert httpx2.get(box.download_url("y"), trust_env=False).text == "y" * 100_000
    assert httpx2.get(box.download_url("y").replace("v1_", "v1_x"), trust_env=False).status_code == 401
    assert box.run_code(SERVER).error is None
    with http_to(b, Host=box.get_host(8000)) as http:
        assert http.post("/path", content=bytes(1 << 20)).json()["size"] == 1 << 20
    with websocket_to(b, box.get_host(8000)) as way:
        way.send("there and back")
        assert way.recv() == "there and back"
    assert [info.sandbox_id for info in e2b.Sandbox.list().next_items()] == [box.sandbox_id]
    box.kill()
    with pytest.raises(e2b.TimeoutException, match="killed"):
        handle.wait()
    brief = e2b.Sandbox.create(api_key=a.cli("token", "create", "brief").stdout.strip())
    handle = brief.commands.run("sleep 999", background=True)
    assert a.cli("token", "revoke", "brief").returncode == 0
    with pytest.raises(e2b.AuthenticationException):
        handle.wait()


def test_a_url_works_on_the_port_listener_of_any_node(trio):
    a, b, _ = trio.nodes
    with b.client() as client:
        box, local = client.get(create_on(a)), client.get(create_on(b))
        value_of(box, SERVER)
        url = f"{local.url(1).rpartition('/')[0]}/{box.url(8000).rpartition('/')[2]}"
        with httpx2.Client(trust_env=False, timeout=60 * SCALE) as http:
            for size in (1 << 20, 0):
                seen = http.post(f"{url}/a?b", content=bytes(size)).json()
                assert (seen["path"], seen["size"], seen["Host"]) == ("/a?b", size, "localhost:8000")
            assert http.get(url[:-4] + "aaaa").status_code == 404
            with http.stream("GET", f"{url}/stream") as stream:
                assert next(stream.iter_lines()) == "first"
            assert value_of(box, f"left.wait({20 * SCALE})") == "True"
            box.revoke_url(8000)
            assert http.get(url).status_code == 404


def test_status_ls_top_and_quarantine_reach_the_whole_cluster(trio):
    a, b, c = trio.nodes
    first, second = create_on(a, labels={"kind": "odd"}), create_on(c)
    state = json.loads(b.cli("status", "--json").stdout)
    shown = {node["name"]: (node["state"], node["sandboxes"]) for node in state["cluster"]["nodes"]}
    assert shown == {"a": ("serving", 1), "b": ("serving", 0), "c": ("serving", 1)}
    assert (state["sandboxes"], state["pools"]["default"]["sandboxes"], "extra" in state["pools"]) == (
        2,
        2,
        True,
    )
    assert [line.split()[:2] for line in b.cli("status").stdout.splitlines()[1:4]] == [
        [n, "serving"] for n in "abc"
    ]
    for command in ("ls", "top"):
        rows = [line.split()[:2] for line in b.cli(command).stdout.splitlines() if line.startswith("sb")]
        assert sorted(rows, key=lambda row: row[1]) == [[first, "a"], [second, "c"]]
    with b.remote(b.token()) as client:
        assert [(n["address"], n["sandboxes"]) for n in client.status()["cluster"]["nodes"]] == [
            (None, 0)
        ] * 3
    with http_to(b, Authorization=f"Bearer {a.token('--metrics')}") as http:
        assert 'vmpool_cluster_nodes{state="serving"} 3' in http.get("/metrics").text
    for arguments in (("--label", "kind=odd"), (second,)):
        assert b.cli("quarantine", *arguments).returncode == 0
    assert b.cli("ls").stdout.count("quarantined") == 2


def test_a_node_speaks_only_to_holders_of_the_secret(trio):
    address = split_address(view_from(trio.nodes[0])["nodes"][0]["address"])
    about = {"call": "0" * 16, "via": "x", "front": "x", "caller": {"tenant": "x", "pools": None}}
    request = wire.frame([wire.VERSION, "node.report", {}, None, False, about])

    def answer_to(context):
        with socket.create_connection(address, 20 * SCALE) as plain:
            if context:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            try:
                with context.wrap_socket(plain) if context else plain as way:
                    way.sendall(request)
                    return way.recv(4096)
            except (ssl.SSLError, ConnectionError):
                return b""

    def holder_of(secret):
        return certificates.contexts(Secret(secret, "vmpool"), "00000000")[1]

    assert b"serving" in answer_to(holder_of(SECRET))
    for stranger in (None, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), holder_of(SECRET[::-1])):
        assert b"serving" not in answer_to(stranger)
