"""A guest that has taken over its agent costs only its own sandbox.

The test stops a real sandbox and speaks on its FIFOs in the agent's place, to a real daemon.
"""

import os
import select
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from guest_agent import protocol
from guest_agent.protocol import CHUNK_BYTES, DONE, OUTPUT
from tests.support.daemon import wait_until
from tests.support.guest import value_of
from vmpool import SandboxGone
from vmpool.rpc.wire import unpack

ENDLESS = range(1_000_000)


def has_stopped(pid):
    return all("State:\tT" in status.read_text() for status in Path(f"/proc/{pid}/task").glob("*/status"))


class Impostor:
    def __init__(self, daemon, box):
        # With work running, the daemon never halts the sandbox itself, and so never wakes it.
        box.start("sleep 600")
        record = daemon.record_of(box)
        os.kill(record["pid"], signal.SIGSTOP)
        # Until then a thread that waits on the FIFO could still take the request.
        wait_until(lambda: has_stopped(record["pid"]))
        directory = daemon.home / "machines" / record["id"]
        self._requests = open(directory / "to-guest", "rb", buffering=0)  # noqa: SIM115
        self._replies = open(directory / "from-guest", "wb", buffering=0)  # noqa: SIM115
        self._offset = self._acknowledged = 0

    def _receive(self):
        if not select.select([self._requests], [], [], 30)[0] or not (length := self._requests.read(4)):
            raise BrokenPipeError
        body = self._requests.read(int.from_bytes(length, "big"))
        self.epoch = self._requests.read(protocol.EPOCH_BYTES)
        return unpack(body)

    def play(self, attack):
        with self._requests, self._replies, suppress(BrokenPipeError):
            while (message := self._receive())[0] != protocol.START or message[2] == "idle":
                pass
            self.name = message[1]
            attack(self)

    def write(self, data):
        self._replies.write(data)

    def send(self, *message):
        self.write(protocol.frame(self.epoch, list(message)))

    def output(self, stream, data):
        while self._offset >= self._acknowledged + protocol.WINDOW_BYTES:
            if (message := self._receive())[0] == protocol.ACK:
                self._acknowledged = message[2]
        self.send(OUTPUT, self.name, self._offset, stream, data)
        self._offset += protocol.record_size(data)


def endlessly(act):
    def attack(agent):
        for number in ENDLESS:
            act(agent, number)
        raise AssertionError("the daemon never hung up")

    return attack


def cell(box):
    box.run_code("1", timeout_s=0.5, max_output_bytes=1 << 20)


BLOCK = bytes(CHUNK_BYTES)
NESTED = b"\x91" * 5000 + b"\x00"
ENTRY = [b"name", "file", 0, 0, 0.0, "user", "user", None]
BREACHES = {
    "oversized": (cell, lambda agent: agent.write(b"\xff\xff\xff\xff" + BLOCK)),
    "noise": (cell, endlessly(lambda agent, _: agent.write(b"\0\0\1\0" * 1000))),
    "nested": (cell, lambda agent: agent.write(len(NESTED).to_bytes(4, "big") + NESTED + agent.epoch)),
    "unrequested output": (cell, lambda agent: agent.send(OUTPUT, "another", 0, "stdout", b"x")),
    "unrequested greeting": (cell, lambda agent: agent.send(protocol.HELLO, 1, {})),
    "unrequested quiesce": (cell, lambda agent: agent.send(protocol.QUIESCE)),
    "wrong types": (cell, lambda agent: agent.send(OUTPUT, [], {}, 1, None)),
    "malformed result": (cell, lambda agent: agent.send(DONE, agent.name, {"death": {"status": 1 << 40}})),
    "unknown stream": (cell, lambda agent: agent.output("/etc/passwd", b"x")),
    "endless displays": (cell, endlessly(lambda agent, _: agent.output("display:0:image/png", BLOCK))),
    "endless streams": (cell, endlessly(lambda agent, number: agent.output(f"display:{number}:a", b"x"))),
    "endless file": (
        lambda box: box.read_file("a", length=1 << 20),
        endlessly(lambda agent, _: agent.output("data", BLOCK)),
    ),
    "endless listing": (
        lambda box: box.list_files(limit=500),
        endlessly(lambda agent, _: agent.output("entries", protocol.pack([ENTRY] * 24))),
    ),
}
STALLS = {
    "silence": (cell, lambda agent: None),
    "truncated": (cell, lambda agent: agent.write(protocol.frame(agent.epoch, [DONE, agent.name, {}])[:-5])),
    "endless output": (cell, endlessly(lambda agent, _: agent.output("stdout", BLOCK))),
    "endless receipts": (
        cell,
        endlessly(
            lambda agent, _: agent.write(protocol.frame(agent.epoch, [protocol.TAKEN, agent.name, 0]) * 1000)
        ),
    ),
    "endless empty listings": (
        lambda box: box.list_files(timeout_s=0.5),
        endlessly(lambda agent, _: agent.output("entries", protocol.pack([]))),
    ),
}


@pytest.mark.parametrize(
    ("attacks", "reason"),
    [(BREACHES, "protocol_error"), (STALLS, "unresponsive")],
    ids=["breaches", "stalls"],
)
def test_a_hostile_agent_costs_only_its_own_sandbox_and_no_memory(make_daemon, attacks, reason):
    daemon = make_daemon().start()
    with (
        daemon.client() as client,
        client.create() as neighbour,
        ThreadPoolExecutor(2 * len(attacks)) as threads,
    ):
        neighbour.run_code("kept = 42")
        boxes = {name: client.create() for name in attacks}
        before, calls, plays = daemon.peak_memory_mib(), {}, []
        for name, (call, attack) in attacks.items():
            plays.append(threads.submit(Impostor(daemon, boxes[name]).play, attack))
            calls[name] = threads.submit(call, boxes[name])
        assert value_of(neighbour, "kept") == "42"
        errors = {name: call.exception(60) for name, call in calls.items()}
        assert {
            name: isinstance(error, SandboxGone) and error.reason for name, error in errors.items()
        } == dict.fromkeys(attacks, reason)
        for play in plays:
            play.result()
        assert [box.id for box in client.list()] == [neighbour.id]
        assert value_of(neighbour, "kept") == "42"
        # The displays that one cell may hold account for 32 of these.
        assert daemon.peak_memory_mib() - before < 56
