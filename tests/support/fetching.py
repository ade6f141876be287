"""Ways for a sandbox to use the network that read the same on both runtimes."""

import shlex

from tests.support.guest import value_of

_CONNECT = """
import os, socket
def connect(host, port):
    if not (proxy := os.environ.get("HTTPS_PROXY")):
        return socket.create_connection((host, port))
    way = socket.create_connection(("127.0.0.1", int(proxy.rpartition(":")[2])))
    way.sendall(bytes([5, 1, 0, 5, 1, 0, 3, len(host), *host.encode(), *port.to_bytes(2)]))
    reply = b""
    while len(reply) < 12 and (more := way.recv(12 - len(reply))):
        reply += more
    if reply[2:4] != b"\\5\\0":
        raise ConnectionRefusedError(reply)
    return way
def greeted(host, port=7):
    way = connect(host, port)
    if way.recv(6) != b"hello\\n":
        raise ConnectionResetError
    return way
"""


def teach_to_connect(box):
    """Defines `connect` and `greeted`, which use SOCKS5 where there is a proxy."""
    value_of(box, _CONNECT)


def curl(box, *arguments):
    return box.run_command(shlex.join(["curl", "--silent", "--show-error", "--fail", *arguments]))


def fetched(box, *arguments):
    done = curl(box, *arguments)
    assert (done.exit_code, done.denied) == (0, []), done
    return done.stdout


def denied(box, *arguments):
    done = curl(box, *arguments)
    assert done.exit_code != 0, done
    assert not done.timed_out
    return done.denied
