"""Runs one program: it lays out the files, starts it, holds it to its memory, and reports its end."""

import os
import signal
import time
from contextlib import ExitStack, suppress

import msgpack

from guest_agent import cells, memory, processes
from guest_agent.accounts import Account, acting_as, environment, find_account, workdir
from guest_agent.layout import PROGRAM_FILES, READ_AT_START
from guest_agent.loop import Callback, Timer, loop
from guest_agent.operation import Operation
from guest_agent.output import Output
from guest_agent.pipes import OutputPipe, attach, detach
from guest_agent.processes import Exit
from guest_agent.programs import confinement
from guest_agent.programs.fork_client import ForkClient
from guest_agent.settings import settings
from guest_agent.task import Refusal, Result, usage_since

_INTERPRETERS = {"python": "python3", "javascript": "node", "bash": "bash"}
_CHECK_MEMORY_S = 0.02
_KILL_AGAIN_S = 0.05

_forks: ForkClient | None = None
_current: "_Program | None" = None


class _Program:
    """Follows one program until its first process exits, which ends all the others."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self._account = confinement.new_account() if settings.confined else find_account(None)
        self._directory = confinement.DIRECTORY if settings.confined else workdir()
        self._most_bytes: int | None = operation.arguments.get("memory_bytes")
        self._peak_bytes = 0
        self._output = Output(operation)
        self._pipes: list[OutputPipe] = []
        self._tag = processes.new_tag()
        self._pid: int | None = None
        self._timer: Timer | None = None
        self._start()
        self.began = time.monotonic()
        self._oom_check = memory.OomCheck(self._tag)
        attach(self._pipes, self._output)
        operation.on_stop = self._kill
        memory.start_watching()
        if self._most_bytes:
            self._next(_CHECK_MEMORY_S, self._check_memory)

    def _start(self) -> None:
        arguments = self.operation.arguments
        code, stdin, files = msgpack.unpackb(self.operation.source)
        self.operation.source = b""
        language, script = arguments["language"], PROGRAM_FILES[arguments["language"]]
        with ExitStack() as childs_ends:
            # The user must own these, or /dev/stdout could not be opened.
            with acting_as(self._account):
                _write_files(self._directory, [(script.encode(), code), *files])
                standard = self._open_standard_streams(stdin, childs_ends)
            env = _environment(self._account, arguments)
            needs_a_new_start = any(name.startswith(READ_AT_START) for name in arguments["env"])
            if language == "python" and _forks and _forks.is_ready and not needs_a_new_start:
                self._tag = _forks.tag
                request = {"uid": self._account.uid, "cwd": self._directory}
                _forks.start({**request, "env": arguments["env"], "script": script}, standard, self._exited)
                return
            argv = [_INTERPRETERS[language], script]
            try:
                self._pid = processes.spawn(
                    argv, self._account, env, self._directory, standard, self._tag, self._exited
                )
            except FileNotFoundError:
                raise Refusal(f"This sandbox has no {argv[0]} on the program's PATH.") from None

    def _open_standard_streams(self, stdin: bytes, childs_ends: ExitStack) -> list[int]:
        file = childs_ends.enter_context(open(os.memfd_create("stdin"), "w+b"))  # noqa: SIM115
        file.write(stdin)
        file.flush()
        file.seek(0)
        standard = [file.fileno()]
        for stream in ("stdout", "stderr"):
            ours, theirs = os.pipe()
            childs_ends.callback(os.close, theirs)
            self._pipes.append(OutputPipe(ours, stream))
            standard.append(theirs)
        return standard

    def _next(self, delay_s: float, step: Callback) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_later(delay_s, step)

    def _check_memory(self) -> None:
        assert self._most_bytes
        if settings.confined:
            pids = confinement.pids_of(self._account)
        else:
            pids = list(processes.members(self._tag, self._pid))
        self._peak_bytes = max(self._peak_bytes, sum(map(memory.resident_bytes, pids)))
        if self._peak_bytes > self._most_bytes:
            self._kill()
        else:
            self._next(_CHECK_MEMORY_S, self._check_memory)

    def _kill(self) -> None:
        if settings.confined:
            confinement.kill_all_of(self._account)
            # A child of the fork server may not have become that user yet.
            self._next(_KILL_AGAIN_S, self._kill)
        else:
            processes.kill_tree(self._tag, self._pid)

    def _exited(self, ending: Exit) -> None:
        if self._timer:
            self._timer.cancel()
        self.operation.on_stop = lambda: None
        stopped, peak_bytes = self.operation.stop_reason, max(self._peak_bytes, ending.peak_bytes)
        # Also when it was quick enough to end between two checks, so that no verdict depends on timing.
        is_too_large = bool(self._most_bytes and peak_bytes > self._most_bytes)
        status = -signal.SIGKILL if is_too_large or stopped else ending.status
        result: Result = {
            "exit_code": status if status >= 0 else 128 - status,
            "stopped": None if is_too_large else stopped,
            "out_of_memory": self._oom_check.saw_kill(failed=status != 0 and not stopped) or is_too_large,
            "usage": usage_since(self.began, ending.cpu_s, peak_bytes),
        }
        if settings.confined:
            confinement.clean_up_after(self._account, lambda is_clean: self._finish(result, is_clean))
        else:
            self._finish(result, is_clean=False)

    def _finish(self, result: Result, is_clean: bool) -> None:
        global _current
        _current = None
        detach(self._pipes, None)
        # After a kill for memory, the fork server or its next child may be among the dead.
        self._output.finish({**result, "reusable": is_clean and not memory.has_killed()})


def _write_files(directory: str, files: list[tuple[bytes, bytes]]) -> None:
    for name, data in files:
        path = os.path.join(os.fsencode(directory), name)
        try:
            with suppress(FileExistsError):
                os.makedirs(os.path.dirname(path))
            with open(path, "wb") as file:
                file.write(data)
        except OSError as error:
            raise Refusal(
                f"Cannot write the program's file {os.fsdecode(name)!r}: {error.strerror}."
            ) from None


def _environment(account: Account, arguments: Result) -> dict[str, str]:
    return (confinement.variables() if settings.confined else {}) | environment(account, arguments)


def confine(operation: Operation) -> None:
    """Prepares the sandbox for many programs, unless that is done. It cannot be undone."""
    global _forks
    if settings.confined:
        operation.finish({})
        return
    cells.close_all()
    confinement.confine()
    try:
        env = _environment(confinement.new_account(), operation.arguments)
        _forks = ForkClient(env, on_settled=lambda: operation.finish({}))
    except FileNotFoundError:
        # A template without Python still runs other languages.
        operation.finish({})


def run(operation: Operation) -> None:
    """Starts a program."""
    global _current
    if _current:
        raise Refusal("This sandbox is running another program.")
    _current = _Program(operation)


def time_out(operation: Operation) -> None:
    """Stops the program if it has run for `after_s`. Only the host knows how long it waited for a CPU."""
    if _current and time.monotonic() - _current.began >= operation.arguments["after_s"]:
        _current.operation.stop("timeout")
    operation.finish({})
