"""Runs cells. Each context runs one at a time, in an interpreter that is replaced when it dies."""

import os
import signal
import time
from collections import deque
from contextlib import suppress
from typing import Any

from guest_agent import memory, preload, processes
from guest_agent.accounts import resolve, workdir
from guest_agent.interpreter import Interpreter
from guest_agent.layout import RESEED_SIGNAL
from guest_agent.loop import Timer, loop
from guest_agent.operation import Operation
from guest_agent.output import Output
from guest_agent.pipes import attach, detach
from guest_agent.protocol import MAX_DISPLAY_BYTES, MAX_DISPLAYS
from guest_agent.settings import settings
from guest_agent.task import Missing, Refusal, Result, Task, describe_failure, usage_since

MAX_CONTEXTS = 16
_MAX_NAMED = 20
_ANNOUNCE_S = 0.05
_INTERRUPT_TRIES = 3
_INTERRUPT_WAIT_S = 0.6
_DEFAULT = ("python", "default")
_DISCARD_AFTER_S = 0.1
_FOR_THE_INTERPRETER = ("env", "warm_up", "preloaded", "image_bytes", "extracts", "json")

_contexts: dict[tuple[str, str], "_Context"] = {}
_preloaded: "_Context | None" = None
"""Has imported pandas. At the first cell it takes the default context's place, or is discarded."""
_generation = 0


class _Cell:
    """Holds the output and the result of the cell that is running."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.began = time.monotonic()
        self.output = Output(task)
        self.tag = processes.new_tag()
        self.oom_check = memory.OomCheck(self.tag)
        self.result: Result = {}
        self.interrupts = 0
        self.timer: Timer | None = None
        self._display_parts = 0
        self._display_bytes = 0
        self._displays: set[int] = set()
        self._announcement: tuple[Timer, int] | None = None

    def announce_soon(self, count: int) -> None:
        """Sends the cell's number after a delay.

        A quick cell's goes with its result, and wakes the host once.
        """
        self._announcement = loop.call_later(_ANNOUNCE_S, self.announce), count

    def announce(self) -> None:
        if self._announcement:
            (timer, count), self._announcement = self._announcement, None
            timer.cancel()
            self.task.emit("count", b"%d" % count)

    def display(self, index: int, mime_type: str, data: bytes) -> None:
        fits = self._display_bytes + len(data) <= MAX_DISPLAY_BYTES and self._display_parts < MAX_DISPLAYS
        if fits and len(mime_type) <= 100:
            self._display_parts += 1
            self._display_bytes += len(data)
            if data and index not in self._displays:
                self._displays.add(index)
                self.output.note_display()
            self.task.emit(f"display:{index:d}:{mime_type}", data)
        else:
            self.result["displays_dropped"] = True


class _Context:
    """Queues the cells that share one interpreter."""

    def __init__(self, language: str, cwd: str | None = None) -> None:
        self.cwd = cwd
        self._language = language
        self._interpreter: Interpreter | None = None
        self._waiting: deque[Task] = deque()
        self._cell: _Cell | None = None
        self._count = 0
        self._unreported_death: Result | None = None
        self._may_have_timers = True
        self.imports: preload.Imports | None = None

    @property
    def is_unused(self) -> bool:
        return not self._count

    @property
    def has_interpreter(self) -> bool:
        return self._interpreter is not None

    @property
    def reseeded_pid(self) -> int | None:
        """Gives its interpreter's pid, unless that is Node.js, whose keys stay the same in a copy."""
        return self._interpreter.pid if self._interpreter and self._language in ("python", "bash") else None

    @property
    def dormant(self) -> bool:
        return bool(self._interpreter and not self._cell and not self._may_have_timers)

    def has_in_queue(self, task: Task) -> bool:
        return task in self._waiting

    def submit(self, task: Task) -> None:
        def leave_queue() -> None:
            self._waiting.remove(task)
            task.finish({"stopped": task.stop_reason, "never_started": True})

        task.on_stop = leave_queue
        self._waiting.append(task)
        self._next()

    def become_a_copy(self) -> None:
        """Cancels the calls that were running, which are the original's. Background cells go on in both."""
        tasks = list(self._waiting)
        if self._cell:
            tasks.append(self._cell.task)
        for task in tasks:
            if isinstance(task, Operation):
                task.stop("cancelled")
        # The next cell reseeds in any case. The signal is for threads and for a cell that runs.
        if self._interpreter and self._count and self._interpreter.has_answered:
            processes.send_signal(self._interpreter.pid, RESEED_SIGNAL)

    def close(self) -> None:
        for task in list(self._waiting):
            task.stop("cancelled")
        if self._interpreter:
            processes.kill_tree(processes.new_tag(), session=self._interpreter.pid)

    def discard(self) -> None:
        """Kills an interpreter that has run no user's cell, and so has started nothing."""
        if self._interpreter:
            self._interpreter.discard()
            self._interpreter = None

    def _next(self) -> None:
        while self._waiting and not self._cell:
            task = self._waiting.popleft()
            try:
                self._begin(task)
            except Exception as error:
                task.finish(describe_failure(error))

    def _begin(self, task: Task) -> None:
        arguments = task.arguments
        sandbox_env = {**settings.network_env, **arguments.get("sandbox_env", {})}
        # The warm interpreter started before the sandbox had variables. One that was used is never dropped.
        if self._interpreter and not self._count and not self._interpreter.suits(sandbox_env):
            self.discard()
        if not self._interpreter:
            self._interpreter = Interpreter(self._language, sandbox_env, self.cwd, self._message, self._died)
        cell = self._cell = _Cell(task)
        if self._unreported_death:
            cell.result["earlier_death"], self._unreported_death = self._unreported_death, None
        task.on_stop = self._interrupt
        attach(self._interpreter.pipes, cell.output)
        # What the cell starts inherits this tag, so a time-out can end that and spare older children.
        with suppress(ProcessLookupError):
            processes.set_tag(self._interpreter.pid, cell.tag)
        request: Result = {key: arguments[key] for key in _FOR_THE_INTERPRETER if key in arguments}
        if self.is_unused and settings.chosen_workdir and not self.cwd:
            # The warm interpreter started before that was chosen.
            request["cwd"] = settings.chosen_workdir
        if not arguments.get("warm_up"):
            self._count += 1
            memory.start_watching()
            if news := self._interpreter.later_output.take_news():
                cell.result |= {"later_output": self._interpreter.later_output.path, "earlier_output": news}
        if arguments.get("extracts"):
            cell.announce_soon(self._count)
        request |= {"number": self._count, "sandbox_env": sandbox_env, "generation": _generation}
        self._interpreter.send(request, task.source)

    def _interrupt(self) -> None:
        """Tries SIGINT a few times, since one can arrive too early or be caught. Then it kills."""
        cell, interpreter = self._cell, self._interpreter
        assert cell and interpreter
        cell.interrupts += 1
        if cell.interrupts > _INTERRUPT_TRIES:
            interpreter.kill()
            return
        processes.send_signal(interpreter.pid, signal.SIGINT)
        processes.kill_tree(cell.tag, spare=interpreter.pid)
        cell.timer = loop.call_later(_INTERRUPT_WAIT_S * settings.time_scale, self._interrupt)

    def _message(self, header: dict[str, Any], payload: bytes) -> None:
        if not (cell := self._cell):
            return
        if header["type"] == "text" and header["stream"] in ("value", "traceback"):
            cell.output.write(header["stream"], payload)
        elif header["type"] == "display":
            cell.display(header["index"], header["mime_type"], payload)
        elif header["type"] == "data_dropped":
            cell.result["data_dropped"] = True
        elif header["type"] == "done":
            if error := header["error"]:
                cell.result["error"] = {
                    **{key: str(error[key])[:10_000] for key in ("kind", "name", "message")},
                    "exit_code": int(error.get("exit_code", 1)) & 0xFF,
                }
            if cell.task.arguments.get("preloaded") and not self.imports:
                self.imports = preload.Imports(**header["imports"])
            if stale := header.get("stale_modules"):
                cell.result["stale_modules"] = ", ".join(stale).encode(errors="replace")[:500]
            if header.get("fork_refused") and self._interpreter:
                # The rest of a fork bomb would outlive its cell, and take each place that is freed.
                processes.kill_tree(cell.tag, spare=self._interpreter.pid)
            self._may_have_timers = bool(header.get("timers", True))
            cell.result["has_value"] = bool(header["has_value"])
            self._note_usage(cell, *(header.get("used") or self._measure()))
            self._end(cell, failed=bool(error))
            self._next()

    def _measure(self) -> tuple[float, int]:
        """Returns the CPU time and the memory of an interpreter that cannot report its own, such as bash."""
        assert self._interpreter
        return processes.cpu_s(self._interpreter.pid), memory.resident_bytes(self._interpreter.pid)

    def _note_usage(self, cell: _Cell, total_cpu_s: float, peak_bytes: int) -> None:
        assert self._interpreter
        # A cell can write these itself, and the host ends a sandbox whose reply is malformed.
        if 0 <= total_cpu_s < 1e9 and type(peak_bytes) is int and 0 <= peak_bytes < 1 << 60:
            cpu_s, self._interpreter.cpu_s = total_cpu_s - self._interpreter.cpu_s, total_cpu_s
            cell.result["usage"] = usage_since(cell.began, max(0, cpu_s), peak_bytes)

    def _died(self, ending: processes.Exit) -> None:
        death: Result = {"status": ending.status}
        if cell := self._cell:
            cell.result["death"] = death
            self._note_usage(cell, ending.cpu_s, ending.peak_bytes)
            self._end(cell, failed=True)
        else:
            self._unreported_death = death
        self._interpreter = None
        self._next()

    def _end(self, cell: _Cell, failed: bool) -> None:
        assert self._interpreter
        self._cell = None
        cell.announce()
        if cell.timer:
            cell.timer.cancel()
        if stopped := cell.task.stop_reason:
            processes.kill_tree(cell.tag, spare=self._interpreter.pid)
            cell.result["stopped"] = stopped
        if cell.oom_check.saw_kill(failed and not stopped):
            cell.result["out_of_memory"] = True
            if "death" in cell.result:
                # No time-out is left to end its children, which would take the next interpreter's memory.
                processes.kill_tree(cell.tag)
        detach(self._interpreter.pipes, self._interpreter.later_output if self._count else None)
        for stream, data in self._interpreter.last_words.items():
            if data is None:
                cell.result["output_cut"] = True
            elif data:
                cell.output.write(stream, data)
        cell.output.finish(cell.result)


def _every_context() -> list[_Context]:
    return [*_contexts.values(), _preloaded] if _preloaded else list(_contexts.values())


def discard_preloaded() -> None:
    """Frees the memory of the preloaded interpreter, if no cell has taken it."""
    global _preloaded
    if _preloaded:
        _preloaded.discard()
        _preloaded = None


def _take_or_discard_preloaded(preloaded: _Context, task: Task) -> None:
    global _preloaded
    _preloaded, unwanted, plain = None, preloaded, _open(_DEFAULT)
    variables = [*task.arguments.get("sandbox_env", ()), *task.arguments.get("env", ())]
    if (
        plain.is_unused
        and not plain.cwd
        and preloaded.has_interpreter
        and preloaded.imports
        and preload.begins_by_importing_pandas(task.source)
        and preloaded.imports.would_be_the_same(workdir(), variables)
    ):
        _contexts[_DEFAULT], unwanted = preloaded, plain
    # Later, since the end of a process would hold the cell up.
    loop.call_later(_DISCARD_AFTER_S, unwanted.discard)


def is_queued(task: Task) -> bool:
    """Tells whether a cell waits for an earlier one."""
    return any(context.has_in_queue(task) for context in _contexts.values())


def dormant_interpreters() -> int:
    """Counts the interpreters that run no cell and have no timer."""
    return sum(context.dormant for context in _every_context())


def become_a_copy() -> None:
    """Tells every context that this machine is now a clone or a fork."""
    global _generation
    _generation += 1
    for context in _every_context():
        context.become_a_copy()


def close_all() -> None:
    """Removes every context, and kills its interpreter."""
    discard_preloaded()
    while _contexts:
        _contexts.popitem()[1].close()


def other_programs() -> str:
    """Names the programs that run besides the interpreters which a copy reseeds."""
    reseeded = {context.reseeded_pid for context in _every_context()}
    names = {processes.name_of(pid) for pid, _ in processes.living() if pid not in reseeded}
    return ", ".join(sorted(filter(None, names))[:_MAX_NAMED])


def _key(task: Task) -> tuple[str, str]:
    return task.arguments.get("language", "python"), task.arguments.get("context") or "default"


def _check_known(task: Task) -> None:
    """Raises if a context must exist and does not. A default context always exists."""
    if (key := _key(task)) not in _contexts and key[1] != "default" and task.arguments.get("must_exist"):
        raise Missing(f"The sandbox has no {key[0]} context {key[1]!r}.")


def _open(key: tuple[str, str], cwd: str | None = None) -> _Context:
    if key not in _contexts:
        if len(_contexts) >= MAX_CONTEXTS:
            raise Refusal(f"The sandbox is at its limit of {MAX_CONTEXTS} contexts. Close or reuse one.")
        _contexts[key] = _Context(key[0], cwd)
    return _contexts[key]


def _describe(key: tuple[str, str]) -> Result:
    cwd = _contexts[key].cwd if key in _contexts else None
    return {"language": key[0], "context": key[1], "cwd": cwd or workdir()}


def run_cell(task: Task) -> None:
    """Queues a cell in its context, which it opens if need be."""
    global _preloaded
    key = _key(task)
    if task.arguments.get("preloaded"):
        _preloaded = _preloaded or _Context("python")
        memory.when_half_is_used(discard_preloaded)
        _preloaded.submit(task)
        return
    if _preloaded and key == _DEFAULT and not task.arguments.get("warm_up"):
        _take_or_discard_preloaded(_preloaded, task)
    if task.arguments.get("if_running") and not (key in _contexts and _contexts[key].has_interpreter):
        task.finish({})
        return
    _check_known(task)
    _open(key).submit(task)


def open_context(operation: Operation) -> None:
    """Opens a context with a working directory, unless it is open."""
    cwd = os.fsdecode(os.path.normpath(resolve({}, operation.arguments.get("cwd") or b"")))
    if not os.path.isdir(cwd):
        raise Refusal(f"Cannot use {cwd} as the working directory: it is no directory.")
    _open(_key(operation), cwd)
    operation.finish(_describe(_key(operation)))


def list_contexts(operation: Operation) -> None:
    """Describes the default contexts and those that were opened."""
    keys = dict.fromkeys([_DEFAULT, ("javascript", "default"), *_contexts])
    operation.finish({"contexts": [_describe(key) for key in keys]})


def restart_context(operation: Operation) -> None:
    """Replaces a context by an empty one, and kills its interpreter."""
    _check_known(operation)
    if old := _contexts.get(key := _key(operation)):
        _contexts[key] = _Context(key[0], old.cwd)
        old.close()
    operation.finish({})


def close_context(operation: Operation) -> None:
    """Removes a context, and kills its interpreter."""
    _check_known(operation)
    if context := _contexts.pop(_key(operation), None):
        context.close()
    operation.finish({})
