"""Reads what a process writes, and feeds it input."""

import fcntl
import os
import select
from collections.abc import Callable
from contextlib import suppress

from guest_agent.loop import Timer, loop
from guest_agent.operation import Operation
from guest_agent.output import LaterOutput, Output
from guest_agent.protocol import CHUNK_BYTES
from guest_agent.writer import Writer

_PIPE_BYTES = 1 << 20
_SMALL_READ_BYTES = 2048
_GATHER_S = 0.002


class OutputPipe:
    """Reads one output of a process. It goes on with no `output`, so that no writer ever blocks."""

    def __init__(self, fd: int, stream: str) -> None:
        self.output: Output | None = None
        self.fd: int | None = fd
        self._stream = stream
        self._later: LaterOutput | None = None
        self._reads = 0
        self._pause: Timer | None = None
        os.set_blocking(fd, False)
        self.resume()

    def resume(self) -> None:
        """Reads again after a pause or back-pressure."""
        if self._pause:
            self._pause.cancel()
            self._pause = None
        if self.fd is not None:
            loop.add_reader(self.fd, self._readable)

    def drain(self) -> None:
        """Gives `output` all that has been written so far."""
        taken = 0
        # Bounded by the pipe's size, since a child may be writing still.
        while taken < _PIPE_BYTES and (count := self._read()):
            taken += count

    def detach(self, later: LaterOutput | None) -> None:
        """Gives `later` what comes from now on."""
        self._later = later
        self.output = None
        self._reads = 0
        self.resume()

    def _read(self) -> int:
        if self.fd is None:
            return 0
        try:
            data = os.read(self.fd, CHUNK_BYTES)
        except BlockingIOError:
            return 0
        except OSError:
            # A terminal ends with EIO.
            data = b""
        if not data:
            loop.remove_reader(self.fd)
            os.close(self.fd)
            self.fd = None
        elif self.output:
            self.output.write(self._stream, data)
        elif self._later:
            self._later.write(data)
        return len(data)

    def _readable(self) -> None:
        count = self._read()
        if self.fd is None:
            return
        self._reads += 1
        if self._reads == 8:
            with suppress(OSError):
                fcntl.fcntl(self.fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        if self.output and self.output.task.full:
            loop.remove_reader(self.fd)
        elif not self.output or (self._reads > 8 and count < _SMALL_READ_BYTES):
            # Waking for each line of a chatty program would take the CPU from it.
            loop.remove_reader(self.fd)
            self._pause = loop.call_later(_GATHER_S, self.resume)


def attach(pipes: list[OutputPipe], output: Output) -> None:
    """Directs the pipes to `output`, and resumes them whenever its task has room again."""

    def resume_all() -> None:
        for pipe in pipes:
            pipe.resume()

    for pipe in pipes:
        pipe.output = output
    output.task.on_drain = resume_all


def detach(pipes: list[OutputPipe], later: LaterOutput | None) -> None:
    """Gives their output all that has been written so far, and `later` what comes after."""
    # They are mostly empty, and one system call tells that of all.
    watched = select.poll()
    by_fd = {pipe.fd: pipe for pipe in pipes if pipe.fd is not None}
    for fd in by_fd:
        watched.register(fd, select.POLLIN)
    for fd, _ in watched.poll(0):
        by_fd[fd].drain()
    for pipe in pipes:
        pipe.detach(later)


class InputPipe:
    """Writes to a process's standard input."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd: int | None = fd
        self._writer = Writer(loop, fd)

    @property
    def closed(self) -> bool:
        return self._writer.broken

    @property
    def busy(self) -> bool:
        return self._writer.on_drain is not None

    def feed(self, operation: Operation, then: Callable[[], None]) -> None:
        """Moves an operation's input across, as fast as the process takes it."""

        def pump() -> None:
            if not self._writer.backlog:
                self._writer.write(operation.take_input())
            if not self._writer.backlog and operation.input_ended:
                self.stop_feeding()
                then()

        operation.on_input = self._writer.on_drain = pump
        pump()

    def stop_feeding(self) -> None:
        """Stops pulling more input when the process has taken what was written."""
        self._writer.on_drain = None

    def close(self) -> None:
        """Closes the pipe, and drops what is unwritten."""
        if self._fd is not None:
            self._writer.stop()
            os.close(self._fd)
            self._fd = None
            if self._writer.on_drain:
                self._writer.on_drain()
