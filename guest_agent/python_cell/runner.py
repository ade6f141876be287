"""Runs cells one after another in the module `__main__`, as a notebook does."""

from __future__ import annotations

import ast
import builtins
import ctypes
import linecache
import os
import resource
import signal
import sys
import types
from contextlib import suppress
from typing import Any

from guest_agent.layout import RESEED_SIGNAL
from guest_agent.python_cell import failures, magics
from guest_agent.python_cell.channel import Channel
from guest_agent.python_cell.displays import Displays
from guest_agent.python_cell.forks import pace_forks_of_forks, reap_after_a_bomb
from guest_agent.python_cell.imports import ImportHooks, describe_imports
from guest_agent.python_cell.seeds import Seeds
from guest_agent.python_cell.streams import Streams

_CO_COROUTINE = 0x80
_flush_c_streams = ctypes.CDLL(None).fflush


class Runner:
    """Holds the cells' namespace, and runs each cell that the agent sends."""

    def __init__(self) -> None:
        self._channel = Channel()
        self._opener = Streams()
        self._displays = Displays(self._channel)
        self._seeds = Seeds()
        pace_forks_of_forks()
        self._generation = 0
        self._hooks = ImportHooks(self._displays.adapters() | self._seeds.adapters())
        self._sandbox_env: dict[str, str] = {}
        self._interruptible = self._has_failed = False
        self._streams: dict[str, Any] = {}
        self._last_value: object = None
        module = types.ModuleType("__main__")
        self._namespace = module.__dict__
        self._namespace["__builtins__"] = builtins
        # Kept, so that the frames which run this loop do not lose their globals.
        self._first_main, sys.modules["__main__"] = sys.modules["__main__"], module
        vars(builtins).update({"display": self._displays.display, magics.RUNNER_NAME: magics.run})

    def serve(self) -> None:
        """Runs cells until the agent leaves."""
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(RESEED_SIGNAL, lambda *_: self._seeds.renew())
        while True:
            request, source = self._channel.receive()
            self._run(request, source.decode(errors="replace"))

    def _on_interrupt(self, _number: int, _frame: object) -> None:
        if self._interruptible and not self._channel.sending:
            raise KeyboardInterrupt

    def _run(self, request: dict[str, Any], source: str) -> None:
        self._open_streams()
        self._hooks.begin_cell()
        reap_after_a_bomb(self._has_failed)
        self._displays.begin_cell(request.get("image_bytes"), request.get("extracts", False))
        if request["sandbox_env"] != self._sandbox_env:
            self._sandbox_env = request["sandbox_env"]
            os.environ.update(self._sandbox_env)
        shadowed = {name: os.environ.get(name) for name in request.get("env", ())}
        os.environ.update(request.get("env", ()))
        namespace = self._namespace
        if request.get("warm_up"):
            self._seeds.forget_choices()
            namespace = {}
        if request["generation"] != self._generation:
            self._generation = request["generation"]
            self._seeds.renew()
        text, failure = self._execute(source, f"<cell {request['number']}>", namespace)
        self._flush_streams()
        if self._channel.forked:
            os._exit(failures.exit_code(failure))
        for name, value in shadowed.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        self._has_failed = failure is not None
        error, traceback = failures.describe(failure)
        self._channel.queue_text("value", text or "")
        self._channel.queue_text("traceback", traceback)
        timers = callable(signal.getsignal(signal.SIGALRM))
        done: dict[str, Any] = {"type": "done", "error": error, "has_value": text is not None}
        if request.get("preloaded"):
            done["imports"] = describe_imports()
        self._channel.queue({**done, "timers": timers, "used": _used()})
        self._channel.flush()

    def _execute(
        self, source: str, filename: str, namespace: dict[str, Any]
    ) -> tuple[str | None, BaseException | None]:
        text = failure = None
        try:
            self._interruptible = True
            try:
                value = None
                for code in _compile(source, filename):
                    value = eval(code, namespace)
                    if code.co_flags & _CO_COROUTINE:
                        from guest_agent.python_cell.awaiting import complete

                        value = complete(value)
                if value is not None:
                    text = self._displays.show_value(value)
                    if namespace.get("_") is None or namespace["_"] is self._last_value:
                        namespace["_"] = self._last_value = value
            except BaseException as error:
                failure = error
            self._displays.end_cell(draw=not isinstance(failure, KeyboardInterrupt))
            self._interruptible = False
        except BaseException as error:
            self._interruptible = False
            failure = failure or error
        # A handler or a mask that the cell left behind must not shield later cells.
        if signal.getsignal(signal.SIGINT) != self._on_interrupt:
            signal.signal(signal.SIGINT, self._on_interrupt)
        return text, failure

    def _open_streams(self) -> None:
        """Opens the standard streams, and again any that a cell has closed."""
        for fd, name in enumerate(("stdin", "stdout", "stderr")):
            if name not in self._streams or _is_closed(getattr(sys, name, None)):
                with suppress(OSError):
                    stream = self._streams[name] = self._opener.open(fd)
                    vars(sys).update({name: stream, f"__{name}__": stream})

    def _flush_streams(self) -> None:
        for stream in (sys.stdout, sys.stderr, *self._streams.values()):
            with suppress(Exception):
                stream.flush()
        _flush_c_streams(None)


def _used() -> tuple[float, int]:
    """Returns the seconds of CPU and the peak of memory so far, with the children that have ended."""
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
    return cpu_s, max(own.ru_maxrss, children.ru_maxrss) << 10


def _is_closed(stream: Any) -> bool:
    try:
        return stream is None or bool(getattr(stream, "closed", False))
    except Exception:
        return True


def _compile(source: str, filename: str) -> list[types.CodeType]:
    """Gives the statements' code, then that of a last expression whose value is wanted."""
    source = source.removeprefix("\ufeff").replace("\r\n", "\n")
    lines = [f"{line}\n" for line in source.split("\n")]
    linecache.cache[filename] = (len(source), None, lines, filename)
    tree = magics.parse(source, filename)
    parts: list[tuple[Any, str]] = [(tree, "exec")]
    if tree.body and isinstance(last := tree.body[-1], ast.Expr) and not source.rstrip().endswith(";"):
        tree.body.pop()
        parts.append((ast.Expression(last.value), "eval"))
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return [compile(part, filename, mode, flags, dont_inherit=True) for part, mode in parts]


def main() -> None:
    """Runs the interpreter."""
    runner = Runner()
    sys.path[0] = ""
    sys.argv = [""]
    runner.serve()
