"""Servers in a sandbox, reached on the daemon's listener by Host name and by header."""

import json
import socket

import httpx2
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.daemon import wait_until
from tests.support.e2b import http_to
from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow

SERVER = """
import base64, hashlib, http.server, json, threading
resume, left = threading.Event(), threading.Event()
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            proof = hashlib.sha1(key.encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
            self.wfile.write(b"HTTP/1.1 101 Yes\\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\n")
            self.wfile.write(b"Sec-WebSocket-Accept: %s\\r\\n\\r\\n" % base64.b64encode(proof))
            while head := self.rfile.read(6):
                data = bytes(b ^ head[2 + at % 4] for at, b in enumerate(self.rfile.read(head[1] & 127)))
                self.wfile.write(bytes([head[0], len(data)]) + data)
        elif self.path == "/stream":
            self.wfile.write(b"HTTP/1.1 200 OK\\r\\nTransfer-Encoding: chunked\\r\\n\\r\\n")
            self.wfile.write(b"6\\r\\nfirst\\n\\r\\n")
            self.rfile.read()
            left.set()
        else:
            size = len(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            seen = json.dumps({"path": self.path, "size": size, **self.headers}).encode()
            self.wfile.write(b"HTTP/1.1 201 Made\\r\\nContent-Length: %d\\r\\n\\r\\n%s" % (len(seen), seen))
    do_POST = do_GET
threading.Thread(target=http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever).start()
"""


def serving(notebook):
    assert notebook.run_code(SERVER).error is None
    return notebook


def websocket_to(daemon, host):
    way = socket.create_connection(("127.0.0.1", int(daemon.http().rpartition(":")[2])))
    return connect(f"ws://{host}/", sock=way, open_timeout=30 * SCALE)


def test_a_port_is_reached_by_its_host_name_and_by_headers(notebook, daemon, api_key):
    host = serving(notebook).get_host(8000)
    assert host == f"8000-{notebook.sandbox_id}.localhost:{daemon.http().rpartition(':')[2]}"
    for headers in ({"Host": host}, {"E2b_Sandbox_Id": notebook.sandbox_id, "E2b_Sandbox_Port": "8000"}):
        with http_to(daemon, **headers, X_API_Key=api_key, Own="kept") as http:
            answer = http.post("/healthz/a%2Fb?x=1", content=bytes(1 << 20))
            seen = {name.lower(): value for name, value in answer.json().items()}
            assert (answer.status_code, seen["path"], seen["size"]) == (201, "/healthz/a%2Fb?x=1", 1 << 20)
            assert (seen["host"], seen["own"], api_key in answer.text) == ("localhost:8000", "kept", False)
            assert http.get("/sandboxes").json()["path"] == "/sandboxes"
    with http_to(daemon, Host=host) as http, http.stream("GET", "/stream") as stream:
        assert next(stream.iter_lines()) == "first"
    assert notebook.run_code(f"left.wait({20 * SCALE})").text == "True"
    with http_to(daemon, Host=notebook.get_host(8001)) as http:
        assert http.get("/").status_code == 502
    with websocket_to(daemon, host) as websocket:
        websocket.send("there and back")
        assert websocket.recv() == "there and back"
        notebook.kill()
        with pytest.raises(ConnectionClosed):
            websocket.recv(20 * SCALE)
    with http_to(daemon, Host=host) as http:
        assert "was not found" in http.get("/").json()["message"]


def test_a_private_port_needs_the_traffic_token_which_runs_no_code(interpreters, daemon):
    notebook = serving(interpreters.create(network={"allow_public_traffic": False}))
    host, token = notebook.get_host(8000), notebook.traffic_access_token
    for shown, status in (("", 403), (token[:-1], 403), (token, 201)):
        with http_to(daemon, Host=host, E2B_Traffic_Access_Token=shown) as http:
            answer = http.get("/")
            assert (answer.status_code, token in answer.text) == (status, False)
    with pytest.raises(InvalidStatus, match="403"):
        websocket_to(daemon, host)
    with http_to(daemon, Host=notebook.get_host(49999), E2B_Traffic_Access_Token=token) as http:
        assert http.get("/contexts").status_code == 200
        assert http.post("/execute", json={"code": "1"}).status_code == 401
        answer = http.post(
            "/execute", json={"code": "6 * 7"}, headers={"X-Access-Token": notebook._envd_access_token}
        )
        assert [
            line["text"] for line in map(json.loads, answer.iter_lines()) if line["type"] == "result"
        ] == ["42"]


def test_the_id_that_is_logged_opens_no_port(notebook, daemon, client):
    logged = client.get(serving(notebook).sandbox_id).id
    for name, status in ((notebook.sandbox_id, 201), (logged, 502), (logged + "0" * 20, 502)):
        with http_to(daemon, Host=f"8000-{name}.localhost") as http:
            assert http.get("/").status_code == status
    notebook.kill()
    wait_until(lambda: daemon.audit("end", sandbox=logged))
    exported = daemon.log() + "".join(file.read_text() for file in daemon.home.glob("audit/*.jsonl"))
    assert (logged in exported, notebook.sandbox_id in exported) == (True, False)


def test_a_visit_resumes_only_a_sandbox_that_asked_for_it(interpreters, daemon):
    for wakes, status in ((False, 502), (True, 201)):
        notebook = serving(interpreters.create(lifecycle={"on_timeout": "pause", "auto_resume": wakes}))
        notebook.pause()
        with http_to(daemon, Host=notebook.get_host(8000)) as http:
            assert (http.get("/").status_code, notebook.is_running()) == (status, wakes)


def test_quarantine_turns_visitors_out_and_other_sandboxes_never_let_them_in(notebook, daemon, client):
    with http_to(daemon, Host=serving(notebook).get_host(8000)) as http:
        with http.stream("GET", "/stream") as stream:
            lines = stream.iter_lines()
            next(lines)
            assert daemon.cli("quarantine", notebook.sandbox_id).returncode == 0
            with pytest.raises(httpx2.RemoteProtocolError):
                next(lines)
        assert http.get("/").status_code == 403
        client.get(notebook.sandbox_id).resume()
        wait_until(lambda: http.get("/").status_code == 403 and notebook.is_running())
        (evidence,) = client.list_snapshots()
        client.remove_snapshot(f"{evidence.tenant}/{evidence.name}")
    with client.create() as native, http_to(daemon, Host=f"8000-{native.id}.localhost") as http:
        native.run_code(SERVER)
        assert "There is no sandbox" in http.get("/").text
