"""Runs Firecracker as a script would that only jails, loads and asks."""

import fcntl
import json
import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from guest_agent.layout import VSOCK_PORT
from vmpool import deadlines, paths
from vmpool.bench.bare.guest import BareGuest, on_own_thread, relay_command
from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.host import namespaces, process
from vmpool.host.files import clone_file
from vmpool.images import kernel
from vmpool.images.rootfs import IMAGE
from vmpool.runtimes.firecracker import calls, jail, network
from vmpool.runtimes.firecracker.api import Request
from vmpool.runtimes.firecracker.release import find_firecracker
from vmpool.runtimes.interface import MachineSpec

_SET_INTERFACE, _SET_PERSIST, _SET_OWNER, _TAP = 0x400454CA, 0x400454CB, 0x400454CC, 0x1002


class BareFirecracker:
    """Implements `BareRuntime` with the jailer and Firecracker's API."""

    restore_name = "a bare jail and load"

    def __init__(self, config: Config, spec: MachineSpec, home: Path) -> None:
        self._binary, self._jailer = find_firecracker(config)
        self._kernel = kernel.find_kernel(config)
        self._spec = spec
        self._home = home

    def restore(self, snapshot: Path) -> BareGuest:
        return self._start({file.name: file for file in snapshot.iterdir()}, calls.load(self._spec, ()))

    def snapshot_relay(self, snapshot: Path) -> None:
        requests = calls.boot(self._spec, (), relay_command("vsock"), [calls.TEMPLATE])
        with self._start({calls.KERNEL: self._kernel}, requests) as guest:
            guest.ping()
            self._save_memory(guest, snapshot)

    def save(self, guest: BareGuest, snapshot: Path, resume: bool) -> None:
        guest.quiesce()
        self._save_memory(guest, snapshot)
        clone_file(self._root(guest) / calls.DISK, snapshot / calls.DISK)
        if resume:
            _send(self._root(guest), calls.resume())

    def _save_memory(self, guest: BareGuest, snapshot: Path) -> None:
        guest.cgroup.limit_memory(3 * self._spec.memory_mib)
        _send(self._root(guest), [*calls.pause(), *calls.save()])
        for name in (calls.STATE, calls.MEMORY):
            (self._root(guest) / (calls.NEW + name)).rename(snapshot / name).chmod(0o444)

    def _root(self, guest: BareGuest) -> Path:
        return guest.directory / self._binary.name / guest.id / "root"

    def _start(self, files: dict[str, Path], requests: list[Request]) -> BareGuest:
        spec, uid = self._spec, jail.new_uid()
        files |= {calls.AGENT: spec.agent_dir / IMAGE, calls.TEMPLATE: spec.template_image}
        with ExitStack() as unless_started:
            guest = unless_started.enter_context(BareGuest(self._home, jail.limits(spec)))
            root = self._root(guest)
            root.mkdir(parents=True)
            if disk := files.pop(calls.DISK, None):
                clone_file(disk, root / calls.DISK)
                os.chown(root / calls.DISK, uid, uid)

            def spawn() -> process.Child:
                namespaces.enter_private_mounts()
                for name, source in files.items():
                    namespaces.bind_read_only(source, root / name)
                namespaces.enter_private_network()
                with open("/dev/net/tun", "r+b", buffering=0) as tun:
                    fcntl.ioctl(tun, _SET_INTERFACE, struct.pack("16sH22x", network.TAP_NAME.encode(), _TAP))
                    fcntl.ioctl(tun, _SET_OWNER, uid)
                    fcntl.ioctl(tun, _SET_PERSIST, 1)
                argv = jail.command(guest.directory, uid, self._jailer, self._binary, spec)
                return process.spawn(
                    argv, [guest.open(os.devnull, os.O_RDWR)] * 3, guest.cgroup.procs_files, {}
                )

            def dial() -> None:
                # This closes the connection before, which the relay is waiting on.
                with _connect(root / calls.VSOCK, _reach_guest) as stream:
                    os.dup2(stream.fileno(), guest.read_fd, inheritable=False)

            guest.read_fd = guest.write_fd = guest.open(os.devnull, os.O_RDWR)
            guest.callback(on_own_thread(spawn).wait)
            guest.callback(guest.cgroup.remove)
            _send(root, requests)
            guest.redial = dial
            dial()
            unless_started.pop_all()
        return guest


def _connect(path: Path, greet: Callable[[socket.socket], None] = lambda _: None) -> socket.socket:
    give_up = time.monotonic() + deadlines.BOOT_S
    while time.monotonic() < give_up:
        stream = socket.socket(socket.AF_UNIX)
        try:
            with paths.socket_address(str(path)) as address:
                stream.connect(address)
            greet(stream)
        except OSError:
            stream.close()
            time.sleep(0.001 * deadlines.SCALE)
        else:
            return stream
    raise HostError(f"The baseline's Firecracker did not answer at {path.name}.")


def _reach_guest(stream: socket.socket) -> None:
    stream.sendall(f"CONNECT {VSOCK_PORT}\n".encode())
    if not stream.recv(32).startswith(b"OK "):
        raise ConnectionRefusedError


def _send(root: Path, requests: list[Request]) -> None:
    with _connect(root / jail.API_SOCKET) as api:
        api.settimeout(deadlines.RUNTIME_CALL_S)
        for method, path, fields in requests:
            body = json.dumps(fields)
            api.sendall(f"{method} {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            if not (reply := api.recv(4096)).startswith(b"HTTP/1.1 204"):
                raise HostError(f"The baseline's Firecracker refused {path}: {reply!r}")
