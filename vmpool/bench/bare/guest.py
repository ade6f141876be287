"""Drives a guest with no daemon. It runs either vmpool's agent or a relay of raw bytes."""

import os
import select
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Protocol, TypeVar

from guest_agent import protocol
from guest_agent.layout import VSOCK_PORT
from vmpool import deadlines
from vmpool.errors import HostError
from vmpool.host.cgroups import Limits
from vmpool.runtimes.machine import cgroup_of

T = TypeVar("T")

_BLOCK = bytes(1 << 20)
# Short, since under Firecracker it travels on the kernel's command line.
_RELAY = f"""
import os,sys
def serve(i,o,most):
 b=memoryview(bytearray(1<<20))
 while h:=os.read(i,9):
  if h[0]>1:continue
  os.set_blocking(i,True);os.set_blocking(o,True);n=int.from_bytes(h[1:])
  while n:n-=os.readv(i,[b[:n]]) if h[0] else os.write(o,b[:min(n,most)])
  os.write(o,b'k')
if sys.argv[1]=='stdio':serve(0,1,1<<20)
import _socket as s
l=s.socket(s.AF_VSOCK);l.bind((s.VMADDR_CID_ANY,{VSOCK_PORT}));l.listen()
while 1:
 c=l._accept()[0]
 try:serve(c,c,31<<10)
 except OSError:pass
"""


def relay_command(channel: str) -> list[str]:
    """Returns the command of a guest that only relays bytes."""
    return ["/usr/bin/python3", "-c", f"exec(bytes.fromhex('{_RELAY.encode().hex()}'))", channel]


def on_own_thread(function: Callable[[], T]) -> T:
    """Runs `function` on a thread that ends with it, so that it may enter namespaces."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


class BareGuest(ExitStack):
    """Holds a guest's directory, cgroup and descriptors.

    Closing it kills the guest, which is quicker than asking its runtime to.
    """

    def __init__(self, parent: Path, limits: Limits) -> None:
        super().__init__()
        self.id = os.urandom(8).hex()
        self.directory = parent / self.id
        self.cgroup = cgroup_of(self.directory)
        self.read_fd = self.write_fd = -1
        self.redial: Callable[[], None] | None = None
        self.directory.mkdir()
        self.callback(shutil.rmtree, self.directory)
        self.callback(self.cgroup.remove)
        self.cgroup.create(limits)

    def open(self, path: str | Path, flags: int) -> int:
        """Opens a descriptor that is closed with the guest."""
        fd = os.open(path, flags)
        self.callback(os.close, fd)
        return fd

    def _answers(self, within_s: float) -> bool:
        waiting = select.poll()
        waiting.register(self.read_fd, select.POLLIN)
        return bool(waiting.poll(1000 * within_s))

    def receive(self, most: int = 1 << 20) -> bytes:
        """Returns the guest's next bytes, or raises if none come in time."""
        if not self._answers(deadlines.RUNTIME_CALL_S) or not (data := os.read(self.read_fd, most)):
            raise HostError("A guest of the benchmark's baseline did not answer. Run `vmpool doctor`.")
        return data

    def _first_exchange(self, request: bytes, nudge: bytes) -> bytes:
        """Sends the first request, and redials until it is answered.

        A restored guest can reset a vsock connection that has just opened. A write brings that out.
        """
        give_up = time.monotonic() + deadlines.RUNTIME_CALL_S
        while self.redial and time.monotonic() < give_up:
            with suppress(ConnectionError):
                os.write(self.write_fd, request)
                while not self._answers(deadlines.NUDGE_S) and time.monotonic() < give_up:
                    os.write(self.write_fd, nudge)
                if self._answers(0) and (data := os.read(self.read_fd, 1 << 16)):
                    return data
            self.redial()
        os.write(self.write_fd, request)
        return self.receive()

    def ping(self) -> None:
        """Makes the first exchange with the relay."""
        self._first_exchange(bytes(9), nudge=b"\2" * 9)

    def ask(self, code: str) -> str:
        """Greets the agent and runs a cell, in one write."""
        epoch, value, name = b"baseline", b"", self.id
        start = [protocol.START, name, "cell", {"source_bytes": len(code), "keep_bytes": 1000}, 0]
        frames = (
            protocol.frame(epoch, message)
            for message in (start, [protocol.INPUT, name, 0, code.encode(), True])
        )
        greeting = protocol.greeting(epoch, [protocol.HELLO, protocol.VERSIONS])
        data = self._first_exchange(greeting + b"".join(frames), protocol.frame(epoch, protocol.NUDGE))
        reader = protocol.FrameReader(epoch)
        while True:
            for kind, *fields in reader.feed(data):
                if kind == protocol.DONE:
                    return value.decode()
                if kind == protocol.OUTPUT:
                    value += fields[3]
            data = self.receive()

    def quiesce(self) -> None:
        """Has the agent close what a runtime cannot save. It comes after `ask`."""
        os.write(self.write_fd, protocol.frame(b"baseline", [protocol.QUIESCE]))
        self.receive()

    def relay(self, count: int, inward: bool) -> bytes:
        """Moves raw bytes to or from the relay, and gives its closing byte."""
        os.write(self.write_fd, bytes([inward]) + count.to_bytes(8))
        block = memoryview(_BLOCK)
        while count:
            if inward:
                count -= os.write(self.write_fd, block[:count])
            else:
                count -= len(self.receive(min(count, len(block))))
        return self.receive(1)


class BareRuntime(Protocol):
    """Restores and saves guests with no daemon."""

    restore_name: str

    def restore(self, snapshot: Path) -> BareGuest:
        """Gives a connected guest."""

    def save(self, guest: BareGuest, snapshot: Path, resume: bool) -> None:
        """Saves a guest that runs the agent."""

    def snapshot_relay(self, snapshot: Path) -> None:
        """Boots a Python that only relays bytes, and saves it."""
