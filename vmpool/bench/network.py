"""Measures what the gateway costs a download, and what a policy costs a claim."""

import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack

from vmpool.bench import peers
from vmpool.bench.figures import Figure, Goal, Series, check, timed_ms
from vmpool.bench.harness import ANSWER, CELL, Daemon, Harness
from vmpool.bench.latency import IDLE_S
from vmpool.daemon.private import running

_NAME = "bench.test"
_ENOUGH_MIB_S = 100

_SERVER = """
import socket, sys
listener, block = socket.socket(fileno=int(sys.argv[1])), bytes(1 << 20)
while True:
    with listener.accept()[0] as client:
        for _ in range(int(client.recv(16))):
            client.sendall(block)
"""
# The same program on both sides. Where there is a proxy it uses CONNECT, as an HTTPS download does.
_CLIENT = """
import http.client, os, time
def download(host, port, mib):
    began, proxy = time.perf_counter(), os.environ.get("HTTPS_PROXY", "").removeprefix("http://")
    way = http.client.HTTPConnection(proxy or host, None if proxy else port)
    if proxy:
        way.set_tunnel(host, port)
    way.connect()
    way.sock.sendall(b"%d" % mib)
    buffer, total = bytearray(1 << 20), 0
    while count := way.sock.recv_into(buffer):
        total += count
    way.close()
    print(total, 1000 * (time.perf_counter() - began))
download({!r}, {}, {})
"""


def _claim_ms(daemon: Daemon, pool: str, allow: list[str] | None) -> float:
    daemon.settle(IDLE_S)
    with ExitStack() as made:
        return timed_ms(
            lambda: made.enter_context(daemon.client.create(pool, allow=allow)).run_code(CELL).value, ANSWER
        )


def network(harness: Harness) -> None:
    """Measures a claim with a policy and without, and a download through the gateway and on the host."""
    mib = harness.size(512, 4)

    def elapsed_ms(run: Callable[[str], str], host: str) -> float:
        total, _, ms = run(_CLIENT.format(host, port, mib)).partition(" ")
        check(total, str(mib << 20))
        return float(ms)

    def on_the_host(code: str) -> str:
        return peers.output_of(sys.executable, "-c", code, env={})

    with ExitStack() as opened:
        listener = opened.enter_context(socket.create_server(("127.0.0.1", 0)))
        fd, port = listener.fileno(), listener.getsockname()[1]
        opened.enter_context(running([sys.executable, "-c", _SERVER, str(fd)], pass_fds=[fd]))
        allow = [_NAME, f"127.0.0.1:{port}", *(f"*.{number}.{_NAME}" for number in range(18))]
        pools = {"closed": {}, "listed": {"allow": allow}}
        daemon = opened.enter_context(harness.daemon(2, pools, network={"addresses": {_NAME: "127.0.0.1"}}))
        claims = {
            "Create + first cell, with 3 of a pool's 20 rules": lambda: _claim_ms(
                daemon, "listed", allow[:3]
            ),
            "the same with no policy": lambda: _claim_ms(daemon, "closed", None),
        }
        with_policy, without = harness.sample_in_turn(harness.size(40, 1), claims)
        box = opened.enter_context(daemon.client.create("listed"))
        daemon.settle()
        downloads = {
            f"{mib} MiB download through the gateway": lambda: elapsed_ms(
                lambda code: box.run_code(code).stdout, _NAME
            ),
            "the same on the host": lambda: elapsed_ms(on_the_host, "127.0.0.1"),
        }
        ours, direct = (
            Series(series.name, "MiB/s", [1000 * mib / ms for ms in series.samples])
            for series in harness.sample_in_turn(harness.size(7, 1), downloads)
        )
    enough = Goal("at least", min(0.5, float(f"{_ENOUGH_MIB_S / direct.percentile(50):.2g}")))
    harness.results.figures += [
        Figure(with_policy, without, [Goal("at most", 1.2)]),
        Figure(ours, direct, [enough]),
    ]
