"""Forks each Python program of a batch from one warm interpreter. It runs as root, on the template's Python.

Only a child ever reads a request, so no program finds another's code or variables in its memory.
"""

from __future__ import annotations

import builtins
import ctypes
import gc
import importlib
import io
import json
import os
import resource
import socket
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import Any

_AGENT_FD = 3
_MAX_REQUEST_BYTES = 1 << 20
_SET_DUMPABLE = 4
_PRELOADED = "bisect collections copy functools heapq itertools math random re string typing"


def main() -> None:
    """Serves the agent. It returns only in a child whose program has ended, which then exits as usual."""
    agent = socket.socket(fileno=_AGENT_FD)
    for name in _PRELOADED.split():
        importlib.import_module(name)
    prctl = ctypes.CDLL(None).prctl
    # A collection in a child would otherwise touch, and so copy, every page.
    gc.collect()
    gc.freeze()
    agent.send(b"null")
    # The next child is forked ahead, and waits for its request.
    while pid := os.fork():
        _, status, used = os.wait4(pid, 0)
        ending = [os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime, used.ru_maxrss << 10]
        agent.send(json.dumps(ending).encode())
    script = _become_the_program(agent)
    # A change of user hands /proc/self to root, and with it /dev/stdout.
    prctl(_SET_DUMPABLE, 1, 0, 0, 0)
    if any(name.partition(".")[0] in sys.modules for name in os.listdir()):
        # One of its own files may hide a module that is loaded already.
        os.execv(sys.executable, [sys.executable, script])
    _run(script)


def _become_the_program(agent: socket.socket) -> str:
    """Takes on the next program's descriptors, user, directory and variables, and returns its file's name."""
    with agent:
        _, descriptors, _, _ = socket.recv_fds(agent, 1, 4)
    *standard, request_fd = descriptors
    with open(request_fd, "rb", buffering=0) as file:
        request = json.loads(file.read(_MAX_REQUEST_BYTES))
    for target, descriptor in enumerate(standard):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.setsid()
    resource.setrlimit(resource.RLIMIT_RSS, (request["tag"], resource.RLIM_INFINITY))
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


def _run(script: str) -> None:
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
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
