"""Real daemons around a real NATS server, all on loopback."""

import asyncio
import select
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import suppress

import nats

from tests.support.assets import NATS
from tests.support.daemon import Daemon, free_port, settings_for, share_snapshots, wait_until

SECRET = "0123456789abcdef" * 4


class Nats:
    def __init__(self, directory, *options, port=None):
        self.directory = directory
        self.port = port or free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.process = None
        self._options = options

    def start(self):
        place = ("-a", "127.0.0.1", "-p", str(self.port), "-sd", self.directory, "-l", self.directory / "log")
        self.process = subprocess.Popen([NATS.require() / "nats-server", "-js", *place, *self._options])
        wait_until(self._answers)
        return self

    def _answers(self):
        assert self.process.poll() is None, (self.directory / "log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as way:
            return way.recv(4) == b"INFO"

    def stop(self):
        self.process.kill()
        self.process.wait()

    def forget_all(self):
        shutil.rmtree(self.directory / "jetstream")

    def holds(self, data):
        return any(data in path.read_bytes() for path in self.directory.rglob("*.blk"))

    def use(self, work):
        """Gives what `await work(jetstream)` does."""

        async def run():
            async with await nats.connect(self.url) as client:
                return await work(client.jetstream())

        return asyncio.run(run())


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to NATS, and can leave those that are open without an answer."""

    daemon_threads = True

    def __init__(self, nats_port):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"nats://127.0.0.1:{self.server_address[1]}"
        self._nats_port = nats_port
        self._stalls = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stall_open_connections(self):
        self._stalls += 1

    def finish_request(self, node, _):
        stalls = self._stalls
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._nats_port)) as server:
            while True:
                source = select.select([node, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if self._stalls == stalls:
                    (server if source is node else node).sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Cluster:
    def __init__(self, runtime, model, directories, *nats_options):
        self.nats = Nats(directories.mktemp("nats"), *nats_options).start()
        self.secret_file = self.nats.directory / "secret"
        self.secret_file.write_text(f"{SECRET}\n")
        self.nodes = []
        self._runtime = runtime
        self._model = model
        self._directories = directories

    def add(self, name, pools=None, cluster=(), **sections):
        """It is not started yet."""
        home = self._directories.mktemp(name)
        share_snapshots(self._model.home, home)
        own = {"nats": self.nats.url, "secret_file": str(self.secret_file), "node": name}
        own |= {"listen": "127.0.0.1:0", **dict(cluster)}
        settings = settings_for(self._runtime, pools, **{"server": {"listen": "127.0.0.1:0"}, **sections})
        node = Daemon(home, settings := settings | {"cluster": own})
        node.name, node.settings = name, settings
        self.nodes.append(node)
        return node

    def wait_until_whole(self):
        running = [node for node in self.nodes if node.process and node.process.poll() is None]
        for node in running:
            wait_until(lambda n=node: nats_error(n) is None)
            wait_until(lambda n=node: all(states(n).get(o.name) in ("serving", "draining") for o in running))

    def stop(self):
        try:
            for node in self.nodes:
                node.stop()
        finally:
            for node in self.nodes:
                if node.process and node.process.poll() is None:
                    node.process.terminate()
            self.nats.stop()


def view_from(node):
    with node.client() as client:
        return client.status()["cluster"]


def states(node):
    return {shown["name"]: shown["state"] for shown in view_from(node)["nodes"]}


def nats_error(node):
    return view_from(node)["nats_error"]


def create_on(node, token=None, **options):
    """Waits until the node has a clone of its own, so that it passes no claim on. Gives the id."""

    def has_ready():
        own = next(shown for shown in view_from(node)["nodes"] if shown["name"] == node.name)
        return own["pools"]["default"]["ready"]

    wait_until(has_ready)
    with node.client(token) as client:
        box = client.create(**options)
    assert box.node == node.name
    return box.id
