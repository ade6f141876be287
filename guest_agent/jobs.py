"""Runs background jobs: cells, commands and watches that outlast the operation that started them."""

import itertools
import signal
from collections import deque
from typing import Any

from guest_agent import cells, processes, watch
from guest_agent.accounts import shell
from guest_agent.commands import Command
from guest_agent.excerpt import whole_characters
from guest_agent.loop import loop
from guest_agent.operation import Operation
from guest_agent.output import Output
from guest_agent.protocol import MAX_JOBS, RECORD_OVERHEAD, pack
from guest_agent.task import Missing, Refusal, Result, Task

MAX_FINISHED = 32
LOG_BYTES = 2 << 20
_LISTED_SOURCE_BYTES = 128 << 10
_LOGGED = ("stdout", "stderr", "events")

_jobs: dict[int, "Job"] = {}
_numbers = itertools.count(1)
_endings = itertools.count(1)


class Job(Task):
    """Keeps its latest output, to be read by offset. Only a reader that is behind holds it back."""

    def __init__(self, number: int, arguments: dict[str, Any], source: bytes) -> None:
        super().__init__(f"job-{number}", {**arguments, "stream": True, "save": False})
        self.number = number
        self.source = source
        self.tag: str | None = arguments.get("tag")
        self.summary = source[:200].replace(b"\0", b" ")
        self.command: Command | None = None
        self.readers: list[_Reader] = []
        self.log: deque[tuple[int, str, bytes]] = deque()
        self.end = 0
        self.taken = 0
        """The offset that the latest reader reached."""
        self.ending = 0
        """Its place in the order in which jobs have ended."""
        self.was_read = arguments["kind"] == "watch"
        """Whether somebody has its result. A watch has none."""
        self.closing_output: list[tuple[str, bytes]] = []
        """A cell's value, traceback and displays, which every reader gets with the result."""
        self._incomplete: dict[str, bytes] = {}

    @property
    def full(self) -> bool:
        return any(self.end - reader.offset > LOG_BYTES // 4 for reader in self.readers)

    def emit(self, stream: str, data: bytes | int) -> None:
        assert isinstance(data, bytes)
        if stream not in _LOGGED:
            self.closing_output.append((stream, data))
            return
        if stream != "events":
            # Offsets that readers are given must never fall inside a character.
            data = self._incomplete.pop(stream, b"") + data
            whole = whole_characters(data)
            data, self._incomplete[stream] = data[:whole], data[whole:]
        self._append(stream, data)

    def _append(self, stream: str, data: bytes) -> None:
        if data:
            self.log.append((self.end, stream, data))
            self.end += len(data)
            for reader in list(self.readers):
                reader.pump()
            wanted = min((reader.offset for reader in self.readers), default=self.end)
            while self._log_size() > LOG_BYTES and self.log[1][0] <= wanted:
                self.log.popleft()

    def _log_size(self) -> int:
        return self.end - self.log[0][0] + len(self.log) * RECORD_OVERHEAD

    def _finished(self) -> None:
        result, self.result = self.result, None
        for stream, rest in self._incomplete.items():
            self._append(stream, rest)
        self.result = result
        self.source = b""
        for reader in list(self.readers):
            reader.pump()
        self.ending = next(_endings)
        others = [job for job in _jobs.values() if job.result is not None and job is not self]
        if len(others) >= MAX_FINISHED:
            del _jobs[min(others, key=lambda job: (not job.was_read, job.ending)).number]

    def describe(self) -> Result:
        """Returns the job's number, kind, summary and pid, and whether it runs."""
        return {
            "number": self.number,
            "kind": self.arguments["kind"],
            "summary": self.summary,
            "pid": self.command.pid if self.command else None,
            "running": self.result is None,
        }


class _Reader:
    """Copies a job's output to an operation until the job ends, or output comes, or the wait is over."""

    def __init__(self, job: Job, operation: Operation) -> None:
        offset = operation.arguments["offset"]
        self.offset: int = min({"end": job.end, "unread": job.taken}.get(offset, offset), job.end)
        self._job = job
        self._operation = operation
        self._output = Output(operation)
        self._until_output = operation.arguments.get("until_output", False)
        self._start = self.offset
        self._missed = 0
        self._timer = loop.call_later(operation.arguments["wait_s"], self._finish)
        operation.on_stop = self._finish
        operation.on_drain = self._catch_up
        if operation.arguments.get("follow"):
            operation.emit("job", pack([job.describe()["pid"] or 0, bool(job.arguments.get("terminal"))]))
        job.readers.append(self)
        self.pump()

    def _catch_up(self) -> None:
        self.pump()
        if not self._job.full:
            self._job.on_drain()

    def pump(self) -> None:
        job = self._job
        unread = itertools.takewhile(
            lambda record: record[0] + len(record[2]) > self.offset, reversed(job.log)
        )
        for start, stream, data in reversed(list(unread)):
            if self._operation.full:
                return
            self._missed += max(0, start - self.offset)
            self._output.write(stream, data[max(0, self.offset - start) :])
            self.offset = start + len(data)
        if job.result is not None or (self._until_output and self.offset > self._start):
            self._finish()

    def _finish(self) -> None:
        job = self._job
        self._timer.cancel()
        job.readers.remove(self)
        job.taken = self.offset
        ended = job.result is not None and self.offset == job.end
        if ended:
            job.was_read = True
            for stream, data in job.closing_output:
                if stream.startswith("display:"):
                    self._operation.emit(stream, data)
                else:
                    self._output.write(stream, data)
        state = {"kind": job.arguments["kind"], "offset": self.offset, "missed": self._missed, "ended": ended}
        result = job.result if ended else None
        self._output.finish({**(result or {}), "job": state})
        if job.arguments.get("ends_with_reader"):
            job.stop("cancelled")
        if not job.full:
            job.on_drain()


def _process(pid: int | None, tag: str | None) -> Job:
    for job in _jobs.values():
        if job.command and job.result is None and (job.command.pid == pid or (tag and job.tag == tag)):
            return job
    raise Missing(f"No command is running with {f'the tag {tag!r}' if tag else f'the pid {pid}'}.")


def _is_a(job: Job, kind: str) -> bool:
    """Tells whether a job is of this kind.

    Only a watch with details gives the events that a follower expects.
    """
    return job.arguments["kind"] == kind and (kind != "watch" or bool(job.arguments.get("details")))


def _job(operation: Operation) -> Job:
    if (number := operation.arguments.get("job")) is None:
        return _process(operation.arguments.get("pid"), operation.arguments.get("tag"))
    kind = operation.arguments.get("only")
    if number in _jobs and kind and not _is_a(_jobs[number], kind):
        raise Missing(f"Job {number} is not a {kind} that can be followed.")
    if number not in _jobs:
        raise Missing(
            f"The sandbox has no job {number}. It keeps {MAX_FINISHED} that ended, unread ones first."
        )
    return _jobs[number]


def _running_command(operation: Operation) -> Command:
    job = _job(operation)
    if not job.command:
        raise Refusal(f"Job {job.number} is not a command.")
    if job.result is not None:
        raise Refusal(f"Job {job.number} has ended.")
    return job.command


def running() -> int:
    """Counts the jobs that have not finished."""
    return sum(job.result is None for job in _jobs.values())


def start(operation: Operation) -> None:
    """Starts a job. With `follow`, the same operation also reads its output."""
    if running() >= MAX_JOBS:
        raise Refusal(f"The sandbox is at its limit of {MAX_JOBS} running jobs. Stop one first.")
    job = Job(next(_numbers), operation.arguments["work"], operation.source)
    try:
        if job.arguments["kind"] == "command":
            job.command = Command(job)
        else:
            {"cell": cells.run_cell, "watch": watch.start}[job.arguments["kind"]](job)
    except BaseException:
        job.finish({})
        raise
    _jobs[job.number] = job
    if operation.arguments.get("follow"):
        # In one operation, so that no output can leave the log before it is read.
        _Reader(job, operation)
    else:
        operation.finish(job.describe())


def read(operation: Operation) -> None:
    """Sends a job's output from an offset on."""
    _Reader(_job(operation), operation)


def list_all(operation: Operation) -> None:
    """Describes every job that is kept."""
    operation.finish({"jobs": [job.describe() for job in _jobs.values()]})


def list_processes(operation: Operation) -> None:
    """Describes each command that runs as a job."""
    for job in _jobs.values():
        if job.command and job.result is None:
            given, source = job.arguments, job.source[:_LISTED_SOURCE_BYTES]
            argv = source.split(b"\0") if given.get("argv") else [shell().encode(), b"-c", source]
            about = [job.command.pid, job.tag, argv, given.get("env") or {}, given.get("cwd")]
            operation.emit("process", pack(about))
    operation.finish({})


def stop(operation: Operation) -> None:
    """Cancels a job, or kills what a finished command left running."""
    job = _job(operation)
    if job.command and job.result is not None:
        # The shell has exited, but what it started in the background may not have.
        processes.kill_tree(job.command.tag)
    job.stop("cancelled")
    operation.finish({})


def send_signal(operation: Operation) -> None:
    """Signals every process of a running command."""
    _running_command(operation).send_signal(operation.arguments.get("signal", signal.SIGTERM))
    operation.finish({})


def resize(operation: Operation) -> None:
    """Sets the size of a running command's terminal."""
    _running_command(operation).resize(operation.arguments["columns"], operation.arguments["rows"])
    operation.finish({})


def write(operation: Operation) -> None:
    """Feeds the operation's input to a running command, and with `close` then closes its stdin."""
    stdin = _running_command(operation).stdin
    if not stdin or stdin.closed:
        raise Refusal("This job's input is closed. Start it with stdin=True to feed it.")
    if stdin.busy:
        raise Refusal("The job has not read its earlier input yet.")

    def written() -> None:
        if operation.arguments.get("close"):
            stdin.close()
        operation.finish({})

    def give_up() -> None:
        stdin.stop_feeding()
        operation.finish({"failure": operation.stop_reason})

    operation.on_stop = give_up
    stdin.feed(operation, then=written)
