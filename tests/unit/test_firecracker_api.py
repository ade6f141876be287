import http.server
import json
import socketserver
import threading
from pathlib import Path

import pytest

from vmpool.runtimes.firecracker import api, calls
from vmpool.runtimes.interface import MachineSpec

SPEC = MachineSpec(Path("template"), Path("agent"), vcpus=1, memory_mib=256, disk_mib=64, max_processes=64)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append((self.connection, self.path))
        fault = json.dumps({"fault_message": "no such\x1b file"}).encode() if self.path == "/bad" else b""
        self.send_response_only(400 if fault else 204)
        self.send_header("Content-Length", str(len(fault)))
        self.end_headers()
        self.wfile.write(fault)


def test_calls_share_one_connection_and_a_fault_keeps_its_message(tmp_path):
    address, requests = str(tmp_path / "api"), calls.boot(SPEC, (1, 17, 0))
    with socketserver.ThreadingUnixStreamServer(address, Handler) as server:
        server.seen, server.daemon_threads = [], True
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with pytest.raises(api.ApiError, match=r"refused PUT /bad: no such\\x1b file"):
                api.send_all(address, [*requests, ("PUT", "/bad", {}), ("PUT", "/never", {})])
        finally:
            server.shutdown()
    connections, paths = zip(*server.seen, strict=True)
    assert paths == (*(path for _, path, _ in requests), "/bad")
    assert len(set(connections)) == 1
    with pytest.raises(api.ApiError, match="did not answer"):
        api.send_all(address, requests)


@pytest.mark.parametrize(
    ("version", "has_it"), [((1, 12, 1), False), ((1, 15, 9), False), ((1, 17, 0), True)]
)
def test_newer_fields_go_only_to_releases_that_have_them(version, has_it):
    for requests in (calls.boot(SPEC, version), calls.load(SPEC, version)):
        assert ("/serial" in [path for _, path, _ in requests]) == has_it
