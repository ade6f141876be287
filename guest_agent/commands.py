"""Runs shell commands, on pipes or on a terminal."""

import fcntl
import os
import signal
import struct
import termios
import time
from contextlib import ExitStack, suppress
from typing import Any

from guest_agent import memory, processes, shell_scripts
from guest_agent.accounts import acting_as, environment, find_account, resolve, shell
from guest_agent.operation import Operation
from guest_agent.output import LaterOutput, Output
from guest_agent.pipes import InputPipe, OutputPipe, attach, detach
from guest_agent.plain_commands import plain_argv
from guest_agent.task import Refusal, Task, usage_since


class Command:
    """Runs one command, until its shell exits.

    What the shell left running goes on, and its output goes to a file.
    """

    def __init__(self, task: Task) -> None:
        self.stdin: InputPipe | None = None
        self.tag = processes.new_tag()
        self._task = task
        self._began = time.monotonic()
        self._output = Output(task)
        self._pipes: list[OutputPipe] = []
        self._was_killed = False
        try:
            self.pid = self._spawn()
        except BaseException:
            self._close_stdin()
            raise
        self._oom_check = memory.OomCheck(self.tag)
        attach(self._pipes, self._output)
        task.on_stop = lambda: self.send_signal(signal.SIGKILL)
        if not task.arguments.get("warm_up"):
            memory.start_watching()

    def send_signal(self, number: int) -> None:
        """Signals all its processes. None escapes SIGKILL by forking at that moment."""
        if number == signal.SIGKILL:
            self._was_killed = True
            processes.kill_tree(self.tag, self.pid)
            return
        for pid in processes.members(self.tag, self.pid):
            processes.send_signal(pid, number)

    def resize(self, columns: int, rows: int) -> None:
        """Sets the size of the command's terminal."""
        if not self._task.arguments.get("terminal"):
            raise Refusal("This job has no terminal to resize.")
        if (terminal := self._pipes[0].fd) is not None:
            _set_size(terminal, columns, rows)
            # An older gVisor does not, and a second signal does no harm.
            self.send_signal(signal.SIGWINCH)

    def _spawn(self) -> int:
        arguments, script = self._task.arguments, self._task.source
        account = find_account(arguments.get("user"))
        with ExitStack() as childs_ends:
            # The user must own these, or /dev/stdout could not be opened.
            with acting_as(account):
                connect = self._open_terminal if arguments.get("terminal") else self._open_pipes
                descriptors = connect(childs_ends)
            cwd = os.fsdecode(resolve(arguments, arguments.get("cwd") or b""))
            env = environment(account, arguments)
            launch = (cwd, descriptors, self.tag, self._exited)
            if arguments.get("argv"):
                return _start_program([*map(os.fsdecode, script.split(b"\0"))], account, env, *launch)
            if argv := plain_argv(script, env):
                # If it cannot be run as it is, bash says why in its usual words, or runs it as a script.
                with suppress(OSError):
                    return processes.spawn(argv, account, env, *launch, as_bash_would=True)
            if not shell_scripts.may_be_an_argument(script, shell()):
                descriptors.append(childs_ends.enter_context(shell_scripts.as_a_file(script)).fileno())
                script = shell_scripts.reading_from(3, shell())
            return _start_shell(script, account, env, *launch)

    def _open_pipes(self, childs_ends: ExitStack) -> list[int | str]:
        descriptors: list[int | str] = ["/dev/null"]
        if self._task.arguments.get("stdin"):
            descriptors[0], ours = os.pipe()
            childs_ends.callback(os.close, int(descriptors[0]))
            self.stdin = InputPipe(ours)
        for stream in ("stdout", "stderr"):
            ours, theirs = os.pipe()
            childs_ends.callback(os.close, theirs)
            self._pipes.append(OutputPipe(ours, stream))
            descriptors.append(theirs)
        return descriptors

    def _open_terminal(self, childs_ends: ExitStack) -> list[int | str]:
        ours, theirs = os.openpty()
        childs_ends.callback(os.close, theirs)
        self._pipes.append(OutputPipe(ours, "stdout"))
        self.stdin = InputPipe(os.dup(ours))
        _set_size(ours, *self._task.arguments["terminal"])
        # A session leader gets its controlling terminal by opening it.
        return [os.readlink(f"/proc/self/fd/{theirs}"), 0, 0]

    def _close_stdin(self) -> None:
        if self.stdin:
            self.stdin.close()

    def _exited(self, ending: processes.Exit) -> None:
        status, later = ending.status, LaterOutput(self._task.name)
        detach(self._pipes, later)
        self._close_stdin()
        stopped = self._task.stop_reason
        # A child that was killed with it may not have closed its pipes yet.
        if has_left_work := not self._was_killed and any(pipe.fd is not None for pipe in self._pipes):
            later.write(b"")
        self._output.finish(
            {
                "exit_code": status if status >= 0 else 128 - status,
                "signal": max(0, -status),
                "stopped": stopped,
                "later_output": later.path if has_left_work else None,
                "out_of_memory": self._oom_check.saw_kill(failed=status != 0 and not stopped),
                "usage": usage_since(self._began, ending.cpu_s, ending.peak_bytes),
            }
        )


def _set_size(terminal: int, columns: int, rows: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def _start_program(argv: list[str], *details: Any) -> int:
    try:
        return processes.spawn(argv, *details)
    except OSError as error:
        raise Refusal(f"Cannot run {argv[0]}: {error.strerror}.") from None


def _start_shell(script: bytes, *details: Any) -> int:
    try:
        return processes.spawn([shell(), "-c", "--", script, os.path.basename(shell())], *details)
    except FileNotFoundError:
        raise Refusal("This sandbox has no shell. Give only a program and plain arguments.") from None


def run_command(operation: Operation) -> None:
    """Starts a command, and feeds it the operation's input if it takes any."""
    if stdin := Command(operation).stdin:
        stdin.feed(operation, then=stdin.close)
