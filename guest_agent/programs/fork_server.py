"""Forks each Python program of a batch from one warm interpreter. It runs as root, on the template's Python.

Only a child ever reads a request, so no program finds another's code or variables in its memory.
Under gVisor a child copies the heap in blocks of 2 MiB as it touches it, so this imports little.
"""

from __future__ import annotations

import _socket
import builtins
import ctypes
import gc
import importlib
import io
import marshal
import os
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import Any

_AGENT_FD = 3
_DESCRIPTORS_BYTES = 4 * 4
_SET_DUMPABLE = 4
_PRELOADED = "bisect collections functools heapq itertools math re string typing"
_ACT_AT_EXIT = {"atexit", "threading", "weakref"}


def main() -> None:
    """Serves the agent. It ends only in a child whose program has ended."""
    agent = _socket.socket(fileno=_AGENT_FD)
    for name in _PRELOADED.split():
        importlib.import_module(name)
    libc = ctypes.CDLL(None)
    prctl, exit_process = libc.prctl, libc.exit
    # So that it shows when a program imports it, which may then hide objects from `_needs_finalizing`.
    del sys.modules["gc"]
    harmless_modules = sys.modules.keys() - _ACT_AT_EXIT
    # A collection in a child would otherwise touch, and so copy, every page.
    gc.collect()
    gc.freeze()
    agent.send(b"ready")
    # The next child is forked ahead, and waits for its request.
    while pid := os.fork():
        _, status, used = os.wait4(pid, 0)
        agent.send(b"%d %f %d" % (status, used.ru_utime + used.ru_stime, used.ru_maxrss << 10))
    script = _become_the_program(agent)
    # A change of user hands /proc/self to root, and with it /dev/stdout.
    prctl(_SET_DUMPABLE, 1, 0, 0, 0)
    if any(name.partition(".")[0] in sys.modules for name in os.listdir()):
        # One of its own files may hide a module that is loaded already.
        os.execv(sys.executable, [sys.executable, script])
    streams = sys.stdout, sys.stderr
    gc.freeze()
    exit_code = _run(script)
    # Freeing every module would take a quarter of a small program's time.
    if not _needs_finalizing(harmless_modules) and _flush(sys.stdout, sys.stderr, *streams):
        exit_process(exit_code)
    raise SystemExit(exit_code)


def _become_the_program(agent: _socket.socket) -> str:
    """Takes on the next program's descriptors, user, directory and variables, and returns its file's name."""
    _, ((_, _, descriptors),), _, _ = agent.recvmsg(1, _socket.CMSG_LEN(_DESCRIPTORS_BYTES))
    agent.close()
    *standard, request_fd = memoryview(descriptors).cast("i")
    with open(request_fd, "rb", buffering=0) as file:
        request = marshal.loads(file.read())
    for target, descriptor in enumerate(standard):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.setsid()
    os.setgroups([])
    os.setgid(request["uid"])
    os.setuid(request["uid"])
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        stream = _reopen(fd, name)
        vars(sys).update({name: stream, f"__{name}__": stream})
    script: str = request["script"]
    return script


def _reopen(fd: int, name: str) -> io.TextIOWrapper:
    """Opens a standard stream as Python does at its start. The old one remembers the server's file."""
    old, raw = getattr(sys, name), io.FileIO(fd, "w" if fd else "r", closefd=False)
    raw.name = old.name
    buffer: Any = raw if fd else io.BufferedReader(raw)
    stream = io.TextIOWrapper(buffer, old.encoding, old.errors, "\n", write_through=bool(fd))
    vars(stream)["mode"] = old.mode
    return stream


def _run(script: str) -> int:
    """Runs the program as `__main__`, and returns its exit code."""
    path = os.path.abspath(script)
    module = types.ModuleType("__main__")
    vars(module).update(__file__=path, __builtins__=builtins, __cached__=None, __annotations__={})
    module.__loader__ = SourceFileLoader("__main__", path)
    sys.modules["__main__"], sys.argv, sys.path[0] = module, [script], os.path.dirname(path)
    try:
        with open(path, "rb", buffering=0) as file:
            source = file.read()
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except SystemExit:
        raise
    except BaseException as error:
        assert error.__traceback__
        own_frames = error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(own_frames), own_frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _needs_finalizing(harmless_modules: set[str]) -> bool:
    """Tells whether the program may have left something that acts when Python shuts down."""
    if not sys.modules.keys() <= harmless_modules:
        return True
    # By id, since a metaclass can make a class unhashable.
    kinds = {id(type(made)): type(made) for made in gc.get_objects()}
    return any(hasattr(kind, "__del__") for kind in kinds.values())


def _flush(*streams: Any) -> bool:
    """Flushes streams, and tells whether that worked. Python's own shutdown reports it if not."""
    try:
        for stream in streams:
            stream.flush()
    except Exception:
        return False
    return True
