import http.server
import json
import socketserver
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from vmpool.runtimes.firecracker import api, calls, jail, runtime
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


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_only_an_x86_guest_loses_amx_and_gets_kvm_clock(monkeypatch, machine):
    monkeypatch.setattr(calls.platform, "machine", lambda: machine)
    bodies = {path: body for _, path, body in calls.boot(SPEC, (1, 17, 0))}
    cleared = {
        (leaf["leaf"], change["register"]): int(change["bitmap"][2:].replace("0", "1").replace("x", "0"), 2)
        for leaf in bodies.get("/cpu-config", {}).get("cpuid_modifiers", [])
        for change in leaf["modifiers"]
    }
    is_x86 = machine == "x86_64"
    assert cleared == ({("0x7", "edx"): 0x0340_0000, ("0xd", "eax"): 0x6_0000} if is_x86 else {})
    assert ("clocksource=kvm-clock no-kvmapf" in bodies["/boot-source"]["boot_args"]) == is_x86


def test_a_large_guest_has_room_for_its_page_tables():
    guest_mib = 256 << 10
    pages = guest_mib * 256
    assert jail.memory_mib(replace(SPEC, memory_mib=guest_mib)) - guest_mib > 3 * 8 * pages >> 20


@pytest.mark.parametrize(("unlucky_pauses", "pauses"), [(0, 1), (2, 3), (99, 5)])
async def test_a_pause_in_the_middle_of_a_device_access_is_made_again(monkeypatch, unlucky_pauses, pauses):
    states = []

    async def send(_, requests):
        states.extend(body["state"] for *_, body in requests)

    monkeypatch.setattr(runtime, "_send", send)
    console = SimpleNamespace(
        clear=lambda: None, has_printed=lambda _: states.count("Paused") <= unlucky_pauses
    )
    await runtime._pause(SimpleNamespace(console=console))
    assert states == ["Paused", "Resumed"] * (pauses - 1) + ["Paused"]
