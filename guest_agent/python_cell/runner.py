"""Runs cells one after another in the module `__main__`, as a notebook does."""

from __future__ import annotations

import _thread
import ast
import builtins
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
from guest_agent.python_cell.forks import ForkPacer
from guest_agent.python_cell.imports import ImportHooks, describe_imports
from guest_agent.python_cell.seeds import Seeds
from guest_agent.python_cell.signals import LeftHandlers
from guest_agent.python_cell.standard_streams import StandardStreams

_CO_COROUTINE = 0x80


class Runner:
    """Holds the cells' namespace, and runs each cell that the agent sends."""

    def __init__(self) -> None:
        self._channel = Channel()
        self._streams = StandardStreams()
        self._displays = Displays(self._channel, self._streams)
        self._seeds = Seeds()
        self._forks = ForkPacer()
        failures.hide_own_frames_in_warnings()
        self._generation = 0
        adapters = {"IPython": self._start_shell, "multiprocessing.spawn": _adapt_spawning}
        self._hooks = ImportHooks(adapters | self._displays.adapters() | self._seeds.adapters())
        self._shell: Any = None
        self._sandbox_env: dict[str, str] = {}
        self._interruptible = self._has_failed = self._has_listed_imports = False
        self._streams_may_be_damaged = False
        self._handlers = LeftHandlers(
            {signal.SIGINT: self._on_interrupt, RESEED_SIGNAL: lambda *_: self._seeds.renew()}, self._on_alarm
        )
        self._last_value: object = None
        module = types.ModuleType("__main__")
        self._namespace = module.__dict__
        # `get_ipython` is no builtin, or libraries that look for it would load IPython.
        self._namespace.update(__builtins__=builtins, get_ipython=magics.shell)
        self._enter(os.getcwd())
        # Kept, so that the frames which run this loop do not lose their globals.
        self._first_main, sys.modules["__main__"] = sys.modules["__main__"], module
        vars(builtins).update({"display": self._displays.display, magics.RUNNER_NAME: magics.run})

    def serve(self) -> None:
        """Runs cells until the agent leaves."""
        while True:
            request, source = self._channel.receive()
            self._run(request, source.decode(errors="replace"))

    def _enter(self, directory: str) -> None:
        os.chdir(directory)
        self._namespace["__file__"] = os.path.join(directory, "cell.py")

    def _start_shell(self, ipython: Any) -> None:
        from guest_agent.python_cell import ipython_shell

        ipython_shell.start(self._displays)
        self._shell = ipython.get_ipython()

    def _on_interrupt(self, _number: int, _frame: object) -> None:
        if self._interruptible and not self._channel.sending:
            raise KeyboardInterrupt

    def _on_alarm(self, _number: int, _frame: object) -> None:
        if self._interruptible and not self._channel.sending:
            raise TimeoutError("An alarm went off, and has no handler")

    def _run(self, request: dict[str, Any], source: str) -> None:
        if self._streams_may_be_damaged:
            self._streams.repair()
        if "cwd" in request:
            with suppress(OSError):
                self._enter(request["cwd"])
        self._hooks.begin_cell()
        self._forks.begin_cell(self._has_failed)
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
        text, failure = self._execute(
            source, f"<cell {request['number']}>", namespace, request.get("json", False)
        )
        self._streams.flush()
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
        done: dict[str, Any] = {"type": "done", "error": error, "has_value": text is not None}
        if request.get("preloaded") and not self._has_listed_imports:
            done["imports"], self._has_listed_imports = describe_imports(), True
        if stale := self._hooks.newly_stale_modules():
            done["stale_modules"] = stale
        if self._forks.was_refused(failure):
            done["fork_refused"] = True
        self._channel.queue({**done, "timers": self._handlers.awaits_an_alarm, "used": _used()})
        self._channel.flush()
        # Repairing now spares the next cell the wait, unless this one's code can still run until then.
        self._streams_may_be_damaged = bool(_thread._count()) or self._handlers.has_any
        if not self._streams_may_be_damaged:
            self._streams.repair()

    def _execute(
        self, source: str, filename: str, namespace: dict[str, Any], wants_json: bool
    ) -> tuple[str | None, BaseException | None]:
        text = failure = None
        try:
            self._interruptible = True
            try:
                self._handlers.rearm()
                value = self._evaluate(source, filename, namespace)
                if wants_json:
                    self._displays.send_json(value)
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
        while True:
            # Until that has succeeded, a handler of the cell's can still raise.
            try:
                self._handlers.disarm()
                return text, failure
            except BaseException as error:
                failure = failure or error

    def _evaluate(self, source: str, filename: str, namespace: dict[str, Any]) -> object:
        if self._shell:
            # Extensions such as autoreload act on these events.
            self._shell.events.trigger("pre_run_cell", None)
        value = None
        for code in _compile(source, filename):
            value = eval(code, namespace)
            if code.co_flags & _CO_COROUTINE:
                from guest_agent.python_cell.awaiting import complete

                value = complete(value)
        if self._shell:
            self._shell.events.trigger("post_execute")
        return value


def _adapt_spawning(spawn: Any) -> None:
    from guest_agent.python_cell import spawning

    spawning.adapt(spawn, magics.parse)


def _used() -> tuple[float, int]:
    """Returns the seconds of CPU and the peak of memory so far, with the children that have ended."""
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
    return cpu_s, max(own.ru_maxrss, children.ru_maxrss) << 10


def _compile(source: str, filename: str) -> list[types.CodeType]:
    """Gives the statements' code, then that of a last expression whose value is wanted."""
    source = magics.dedented(source.removeprefix("\ufeff").replace("\r\n", "\n"))
    lines = [f"{line}\n" for line in source.split("\n")]
    linecache.cache[filename] = (len(source), None, lines, filename)
    tree = magics.parse(source, filename)
    parts: list[tuple[Any, str]] = [(tree, "exec")]
    if tree.body and isinstance(last := tree.body[-1], ast.Expr) and not source.rstrip().endswith(";"):
        tree.body.pop()
        parts = [*(parts if tree.body else ()), (ast.Expression(last.value), "eval")]
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return [compile(part, filename, mode, flags, dont_inherit=True) for part, mode in parts]


def main() -> None:
    """Runs the interpreter."""
    # pandas imports pyarrow, whose allocator would start a thread. A sandbox with one is never idle.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    runner = Runner()
    sys.path[0] = ""
    sys.argv = [""]
    # Byte code is matched to its source by the second and the size, so a quick edit would not be seen.
    sys.dont_write_bytecode = True
    runner.serve()
