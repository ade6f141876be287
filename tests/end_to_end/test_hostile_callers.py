"""A caller's requests, connections and unread output cost the daemon only so much, on every front."""

import json
import os
import resource
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from functools import partial
from http.client import HTTPResponse

import httpx2
import pytest
import trustme
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.daemon import VMPOOL, wait_until
from tests.support.guest import value_of
from vmpool import AtCapacity, BadRequest, limits
from vmpool.bench import hostile
from vmpool.bench.neighbour import cost_of, hostile_tenant
from vmpool.rpc import wire

LAZY = {"default": {"min_ready": 0, "max_ready": 0}}
LISTEN = {"listen": "127.0.0.1:0"}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "0"}}


@pytest.fixture(scope="module")
def target(daemon):
    made = hostile_tenant(daemon.url)
    yield made
    with daemon.client() as client:
        client.get(made.sandbox).kill()


def growth_mib(daemon, work):
    return cost_of(daemon.process.pid, work)[1]


def is_closed(connection):
    connection.setblocking(False)
    with suppress(BlockingIOError):
        with suppress(ConnectionError):
            while connection.recv(1 << 20):
                pass
        return True
    return False


@pytest.mark.parametrize("front", hostile.FRONTS)
def test_a_request_past_a_limit_is_refused_by_name_before_it_is_built(daemon, target, front):
    answers = []
    for body in hostile.refusable(target, front):
        assert growth_mib(daemon, lambda body=body: answers.append(target.answer_to(front, body))) < 32
    named = [b"large", b"names and values", b"deep"] * 2 + [b"names and values", b" at most "]
    assert [word in answer for word, answer in zip(named, answers, strict=True)] == [True] * 8, answers


@pytest.mark.parametrize("front", hostile.FRONTS)
def test_unfinished_requests_take_turns_in_memory(daemon, target, box, front):
    size = limits.MAX_BODY_BYTES if front in ("mcp", "e2b") else limits.MAX_STDIN_BYTES
    with ExitStack() as left_open:

        def begin():
            for _ in range(10):
                left_open.enter_context(target.send(front, target.large(front, size, "stdin"), leave_out=3))

        assert growth_mib(daemon, begin) < 75
        assert value_of(box, "6 * 7") == "42"
    assert box.run_command("wc -c", stdin=bytes(limits.MAX_STDIN_BYTES)).stdout == "33554432\n"


@pytest.mark.parametrize("front", ["socket", "websocket"])
def test_a_tenant_with_too_many_unread_results_loses_the_oldest(target, front):
    with ExitStack() as left_open:
        connections = []
        for _ in range(4):
            connections.append(left_open.enter_context(target.start_flood(front)))
            connections[-1].settimeout(30)
            connections[-1].recv(1, socket.MSG_PEEK)

        def has_hung_up():
            # Sending shows a closed connection without reading from it.
            with suppress(ConnectionError):
                return not connections[0].send(b"\x89\x80\0\0\0\0")
            return True

        wait_until(has_hung_up)


def test_output_that_is_not_utf_8_costs_no_more_than_its_size(daemon, box):
    results = []
    flood = "head -c 32M /dev/urandom | tee sent; cat sent >&2"
    run = partial(box.run_command, flood, max_output_bytes=limits.MAX_OUTPUT_BYTES)
    assert growth_mib(daemon, lambda: results.append(run())) < 100
    assert results[0].stdout == results[0].stderr == box.read_file("sent").decode(errors="replace")


def test_a_tenant_at_its_quota_of_buffers_keeps_less_output_and_is_told(make_daemon):
    daemon = make_daemon(LAZY, quota={"max_buffered_mib": 64}).start()
    with daemon.client(daemon.token()) as client, client.create() as box:
        flood = "head -c 30M /dev/zero; head -c 30M /dev/zero >&2"
        done = box.run_command(flood, stdin=bytes(20 << 20), max_output_bytes=limits.MAX_OUTPUT_BYTES)
        assert (done.truncated, "max_buffered_mib" in done.notes[-1]) == (True, True)
        assert not box.run_command(flood, max_output_bytes=limits.MAX_OUTPUT_BYTES).truncated


def test_a_connection_serves_on_after_a_refusal_unless_the_refusal_says_otherwise(daemon):
    host, port = daemon.http("/").split("/")[2].split(":")

    def head(length):
        return f"POST /mcp HTTP/1.1\r\nHost: {host}:{port}\r\nContent-Length: {length}\r\n\r\n".encode()

    def read_answer(connection):
        with HTTPResponse(connection) as answer:
            answer.begin()
            answer.read()
            return answer.status, answer.will_close

    longest = limits.MAX_BODY_BYTES + (1 << 20)
    with socket.create_connection((host, int(port)), timeout=20) as connection:
        connection.sendall(head(longest))
        assert read_answer(connection) == (401, False)
        # The body's end and the next request arrive together.
        connection.sendall(bytes(longest) + head(longest + 1))
        assert read_answer(connection) == (401, True)


def test_a_tenant_has_only_so_many_connections(make_daemon):
    daemon = make_daemon(LAZY, server=LISTEN, quota={"max_connections": 3}).start()
    token = daemon.token()
    with ExitStack() as opened:
        first, *_ = (opened.enter_context(daemon.remote(token)) for _ in range(3))
        with pytest.raises(AtCapacity, match="max_connections"):
            daemon.remote(token)
        for path in ("/mcp", "/v2/sandboxes"):
            answer = httpx2.post(
                daemon.http(path), headers={"Authorization": f"Bearer {token}"}, trust_env=False
            )
            assert "max_connections" in answer.text
        with daemon.remote(daemon.token()) as other:
            assert other.status() and first.status()


def test_a_revoked_token_loses_its_idle_websockets_and_is_told_why(daemon):
    token = daemon.cli("token", "create", "short-lived").stdout.strip()
    url = daemon.http("/rpc").replace("http", "ws")
    with connect(url, additional_headers={"Authorization": f"Bearer {token}"}, proxy=None) as websocket:
        daemon.cli("token", "revoke", "short-lived")
        # Without this, a request that crosses the close would seem to have been lost.
        kind, error = wire.take_message(bytearray(websocket.recv(10)))
        assert (kind, error[0]) == (wire.ERROR, "NotAllowed")
        with pytest.raises(ConnectionClosed):
            websocket.recv(10)


@pytest.mark.parametrize("with_tls", [False, True])
def test_silent_strangers_are_closed_and_never_take_every_descriptor(make_daemon, tmp_path, with_tls):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    authority.configure_trust(trust := ssl.create_default_context())
    daemon = make_daemon(LAZY, server=LISTEN | ({"tls_cert": str(tmp_path / "both.pem")} if with_tls else {}))
    daemon.program = ["prlimit", "--nofile=1024", *VMPOOL]
    health, port = daemon.start().http("/healthz"), int(daemon.http().rpartition(":")[2])
    daemon.program = VMPOOL
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as left_open, daemon.client() as client:
        silent = [left_open.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(1100)]
        assert httpx2.get(health, verify=trust, trust_env=False).text == "ok\n"
        assert client.run_code("6 * 7").value == "42"
        wait_until(lambda: is_closed(silent[-1]))


def open_session(http):
    return http.post("/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO})


def mcp_over_http(daemon, token):
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    return httpx2.Client(base_url=daemon.http(), headers=headers, trust_env=False)


def test_mcp_sessions_count_against_the_rate_and_a_tenant_loses_only_its_own_oldest(make_daemon):
    daemon = make_daemon(LAZY, server=LISTEN, tenants={"slow": {"requests_per_s": 0.1}}).start()
    with mcp_over_http(daemon, daemon.token("--tenant", "slow")) as slow:
        assert {open_session(slow).status_code for _ in range(40)} == {200, 429}
    with mcp_over_http(daemon, daemon.token()) as other, mcp_over_http(daemon, daemon.token()) as greedy:
        theirs = open_session(other).headers["mcp-session-id"]
        own = [open_session(greedy).headers["mcp-session-id"] for _ in range(limits.MAX_MCP_SESSIONS + 1)]
        ping = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
        for http, session, status in ((other, theirs, 200), (greedy, own[0], 404), (greedy, own[1], 200)):
            assert http.post("/mcp", json=ping, headers={"mcp-session-id": session}).status_code == status


def test_an_allowed_origin_gets_its_preflight_answered_and_no_other_does(make_daemon):
    daemon = make_daemon(LAZY, server=LISTEN | {"allowed_origins": ["https://app.test"]}).start()
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with httpx2.Client(base_url=daemon.http(), trust_env=False) as http:
        for path in ("/mcp", "/v2/sandboxes"):
            for origin, status, allowed in (
                ("https://app.test", 200, True),
                ("https://other.test", 403, False),
            ):
                answer = http.options(path, headers=asking | {"Origin": origin})
                assert (answer.status_code, "access-control-allow-origin" in answer.headers) == (
                    status,
                    allowed,
                )
        refused = http.post("/mcp", headers={"Origin": "https://app.test"})
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (
            401,
            "https://app.test",
        )


def test_too_many_variables_are_named_as_that(client):
    for count, words in ((5000, "Bad env: a request may hold at most"), (4500, "Bad env: .* at most 1024")):
        with pytest.raises(BadRequest, match=words):
            client.create(env={f"V{number}": "" for number in range(count)})


def test_vmpool_mcp_ends_quietly_when_its_client_leaves_first(daemon):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*VMPOOL, "mcp"], env=daemon.env, **pipes) as server:
        server.stdout.close()
        hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
        os.write(server.stdin.fileno(), json.dumps(hello).encode() + b"\n")
        server.stdin.close()
        assert (server.stderr.read(), server.wait()) == (b"", 0)
