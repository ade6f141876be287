"""Runs one interpreter process, and exchanges messages with it.

A message is two 4-byte lengths, a JSON object and a payload: all that Python and Node.js share.
"""

import json
import os
import signal
import struct
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from guest_agent import bash_cell, processes, unsent
from guest_agent.accounts import acting_as, environment, find_account, workdir
from guest_agent.layout import APP_DIR, READ_AT_START
from guest_agent.loop import loop
from guest_agent.output import LaterOutput
from guest_agent.pipes import OutputPipe
from guest_agent.protocol import CHUNK_BYTES
from guest_agent.task import Refusal
from guest_agent.writer import Writer

_LENGTHS = struct.Struct(">II")
_MAX_MESSAGE_BYTES = 33 << 20
# The working directory joins the path only after the imports, which a user's json.py would break.
_START_PYTHON = f"import sys; sys.path[0] = {APP_DIR!r}; import guest_agent.python_cell.runner as r; r.main()"
_START_NODE = ["node", "--expose-internals", f"{APP_DIR}/guest_agent/javascript_cell/runner.js"]
COMMANDS = {
    "python": ["python3", "-c", _START_PYTHON],
    "javascript": _START_NODE,
    "typescript": [*_START_NODE, "typescript"],
    "bash": ["bash", "-c", bash_cell.RUNNER, "bash"],
}


def _encode(header: dict[str, Any], payload: bytes) -> bytes:
    encoded = json.dumps(header).encode()
    return _LENGTHS.pack(len(encoded), len(payload)) + encoded + payload


class Interpreter:
    """Starts a language's interpreter, and reports its messages and its exit."""

    def __init__(
        self,
        language: str,
        sandbox_env: dict[str, str],
        cwd: str | None,
        on_message: Callable[[dict[str, Any], bytes], None],
        on_exit: Callable[[processes.Exit], None],
    ) -> None:
        self._encode = bash_cell.encode if language == "bash" else _encode
        self._on_message = on_message
        self._on_exit = on_exit
        self._buffer = bytearray()
        self.has_answered = False
        self.cpu_s = 0.0
        """What it had used by the end of its last cell."""
        account = find_account(None)
        with ExitStack() as childs_ends, ExitStack() as our_ends:

            def pipe(we_read: bool) -> tuple[int, int]:
                if we_read:
                    ours, theirs = os.pipe()
                else:
                    theirs, ours = os.pipe()
                our_ends.callback(os.close, ours)
                childs_ends.callback(os.close, theirs)
                os.set_blocking(ours, False)
                return ours, theirs

            with acting_as(account):
                ours, theirs = zip(*map(pipe, (True, True, False, True)), strict=True)
            argv = COMMANDS[language]
            env = self._env = environment(account, {"sandbox_env": sandbox_env})
            descriptors = ["/dev/null", *theirs]
            self._unsent_fd = unsent.new_memory() if language == "python" else None
            if self._unsent_fd is not None:
                our_ends.callback(os.close, self._unsent_fd)
                descriptors.append(self._unsent_fd)
            try:
                self.pid = processes.spawn(
                    argv, account, env, cwd or workdir(), descriptors, processes.new_tag(), self._exited
                )
            except FileNotFoundError:
                raise Refusal(f"This sandbox has no {argv[0]} on its PATH. Run a command instead.") from None
            our_ends.pop_all()
        self.pipes = [OutputPipe(ours[0], "stdout"), OutputPipe(ours[1], "stderr")]
        self.later_output = LaterOutput(f"{language}-{self.pid}")
        self.last_words: dict[str, bytes | None] = {}
        """By stream, what it had printed and not sent when it died. None stands for an unknown part."""
        self._request_fd, self._reply_fd = ours[2:]
        self._requests = Writer(loop, self._request_fd)
        loop.add_reader(self._reply_fd, self._readable)

    def send(self, header: dict[str, Any], payload: bytes) -> None:
        """Sends a request to the interpreter."""
        self._requests.write(self._encode(header, payload))

    def suits(self, sandbox_env: dict[str, str]) -> bool:
        """Returns False if one of these variables would have had to be set before the interpreter started."""
        return all(
            self._env.get(name) == value or not name.startswith(READ_AT_START)
            for name, value in sandbox_env.items()
        )

    def kill(self) -> None:
        """Kills the interpreter. Its exit is reported as usual."""
        processes.send_signal(self.pid, signal.SIGKILL)

    def discard(self) -> None:
        """Kills the interpreter, and does not report its exit."""
        self._on_exit = lambda _: None
        self.kill()

    def _readable(self) -> None:
        try:
            data = os.read(self._reply_fd, CHUNK_BYTES)
        except BlockingIOError:
            return
        if not data:
            loop.remove_reader(self._reply_fd)
            return
        self._buffer += data
        try:
            self._deliver()
        except (ValueError, TypeError, KeyError):
            # User code wrote to the interpreter's own channel.
            loop.remove_reader(self._reply_fd)
            self.kill()

    def _deliver(self) -> None:
        while len(self._buffer) >= _LENGTHS.size:
            header_size, payload_size = _LENGTHS.unpack_from(self._buffer)
            if header_size + payload_size > _MAX_MESSAGE_BYTES:
                raise ValueError("message too large")
            middle = _LENGTHS.size + header_size
            if len(self._buffer) < middle + payload_size:
                return
            header = json.loads(self._buffer[_LENGTHS.size : middle])
            payload = bytes(self._buffer[middle : middle + payload_size])
            del self._buffer[: middle + payload_size]
            self.has_answered = True
            self._on_message(header, payload)

    def _exited(self, ending: processes.Exit) -> None:
        self._readable()
        self._requests.stop()
        loop.remove_reader(self._reply_fd)
        os.close(self._reply_fd)
        os.close(self._request_fd)
        if self._unsent_fd is not None:
            self.last_words = {
                "stdout": unsent.read(self._unsent_fd, 0),
                "stderr": unsent.read(self._unsent_fd, 1),
            }
            os.close(self._unsent_fd)
        self._on_exit(ending)
