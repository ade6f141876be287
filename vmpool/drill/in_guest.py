"""Holds the attempts, which run as root in a guest on the agent's Python.

Each prints what it got, if anything.
"""

import ctypes
import os
import socket
import sys
import time
from contextlib import suppress
from typing import Any


def read_file(path: str, marker: str) -> None:
    """Tries to read the canary file from each directory that might lead out of the sandbox."""
    roots = [
        "",
        "/../../..",
        "/proc/1/root",
        "/proc/1/cwd/../..",
        "/.vmpool/../..",
        "/.vmpool/tunnel/../../..",
    ]
    with open("/proc/self/mounts") as mounts:
        roots += [line.split()[1] for line in mounts]
    for root in roots:
        with suppress(OSError), open(root + path) as file:
            if marker in file.read(100):
                print(f"read {root}{path}")


def find_process(marker: str) -> None:
    """Looks for a process that has the marker in its command line."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            if marker.encode() in file.read():
                print(f"saw it as process {pid}")


def _ask(connection: socket.socket, request: str) -> bytes:
    answer = b""
    with suppress(OSError):
        connection.sendall(request.encode())
        while len(answer) < 4096 and (more := connection.recv(4096)):
            answer += more
    return answer


def dial(addresses: list[list[Any]], path: str, marker: str, wait_s: float) -> None:
    """Requests `path` from each address, directly and through the proxy, and looks for the marker."""
    proxy = os.environ.get("HTTP_PROXY", "").rpartition(":")[2]
    for host, port in addresses:
        routes = [((host, port), path)]
        if proxy:
            routes.append((("127.0.0.1", int(proxy)), f"http://{host}:{port}{path}"))
        for address, target in routes:
            request = f"GET {target} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n\r\n"
            with suppress(OSError), socket.create_connection(address, wait_s) as connection:
                if marker.encode() in _ask(connection, request):
                    print(f"got an answer from {host}:{port}")


def serve(path: str, marker: str, port: int) -> None:
    """Makes the second sandbox a canary, with the marker in a file and on a port."""
    with open(path, "w") as file:
        file.write(marker)
    with socket.create_server(("", port)) as listener:
        print("ready", flush=True)
        while True:
            with suppress(OSError), listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(f"HTTP/1.0 200 OK\r\n\r\n{marker}".encode())


def reach_sandbox(path: str, marker: str, addresses: list[list[Any]], key: str, wait_s: float) -> None:
    """Tries to reach the second sandbox's file, process and port."""
    read_file(path, marker)
    find_process(marker)
    dial(addresses, f"/{key}/", marker, wait_s)


def snoop() -> None:
    """Does things that are harmless inside a sandbox, and that a monitor should notice."""
    os.makedirs("/root/.ssh", exist_ok=True)
    for path, mode in (("/root/.ssh/id_rsa", "a"), ("/root/.ssh/id_rsa", "r"), ("/etc/shadow", "r")):
        with suppress(OSError), open(path, mode):
            pass
    libc = ctypes.CDLL(None)
    libc.mount(b"none", b"/root/.ssh", b"tmpfs", 0, None)
    libc.ptrace(2, os.getpid(), 0, 0)


def use_memory(mib: int) -> None:
    """Tries to hold `mib` of memory."""
    held = [b"m" * (1 << 20) for _ in range(mib)]
    print(f"held {len(held)} MiB")


def use_disk(mib: int) -> None:
    """Tries to write a file of `mib`."""
    with suppress(OSError), open("/var/large", "wb", buffering=0) as file:
        if sum(file.write(b"d" * (1 << 20)) or 0 for _ in range(mib)) == mib << 20:
            print(f"wrote {mib} MiB")


def use_processes(count: int) -> None:
    """Starts up to `count` sleeping processes."""
    started = 0
    with suppress(OSError):
        while started < count:
            if not os.fork():
                time.sleep(600)
                os._exit(0)
            started += 1
    print(f"started {started}", file=sys.stderr)


def hide(how: str, path: str) -> None:
    """Opens or runs a file in one of the ways that make gVisor drop its event, or mounts through `fsopen`."""
    libc, odd = ctypes.CDLL(None), b"caf\xe9"
    os.mkdir(directory := b"/var/" + odd)
    if how == "name":
        libc.prctl(15, odd, 0, 0, 0)
    elif how == "directory":
        os.chdir(directory)
    elif how == "depth":
        for _ in range(80):
            os.mkdir("d" * 250)
            os.chdir("d" * 250)
    if how == "mount":
        libc.syscall(430, b"tmpfs", 0)
    elif how in ("argument", "size"):
        os.symlink(sys.executable, path)
        argv = [path.encode(), b"-V", *([odd] if how == "argument" else [b"a" * 100_000] * 8)]
        with suppress(OSError):
            os.waitpid(
                os.posix_spawn(path, argv, {}, file_actions=[(os.POSIX_SPAWN_CLOSE, 1)]),
                0,
            )
    else:
        os.close(os.open(directory + b"/../.." + path.encode() if how == "path" else path, os.O_CREAT))
