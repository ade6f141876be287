"""Runs background jobs: cells, commands and watches that outlast the operation that started them."""

import itertools
import signal
from collections import deque
from typing import Any

from guest_agent import cells, processes, watch
from guest_agent.accounts import shell
from guest_agent.commands import Command
from guest_agent.excerpt import whole_characters
from guest_agent.loop import Timer, loop
from guest_agent.operation import Operation
from guest_agent.output import Output
from guest_agent.protocol import MAX_JOBS, RECORD_OVERHEAD, pack
from guest_agent.screen import as_seen
from guest_agent.task import Missing, Refusal, Result, Task

MAX_FINISHED = 32
LOG_BYTES = 2 << 20
_LISTED_SOURCE_BYTES = 128 << 10
_LINGER_S = 0.3
_PROGRESS_EVERY_S = 1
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
        """The offset that the latest reader reached, unless that was cancelled."""
        self.ending = 0
        """Its place in the order in which jobs have ended."""
        self.was_read = arguments["kind"] == "watch"
        """Whether somebody has its result. A watch has none."""
        self.closing_output: list[tuple[str, bytes]] = []
        """A cell's value, traceback and displays, which every reader gets with the result."""
        self.display_offsets: dict[str, int] = {}
        """By a display's index, the offset that the log had reached when it was shown."""
        self._incomplete: dict[str, bytes] = {}

    @property
    def full(self) -> bool:
        return any(self.end - reader.offset > LOG_BYTES // 4 for reader in self.readers)

    def emit(self, stream: str, data: bytes | int) -> None:
        assert isinstance(data, bytes)
        if stream not in _LOGGED:
            self.closing_output.append((stream, data))
            if data and stream.startswith("display:"):
                self.display_offsets.setdefault(stream.split(":")[1], self.end)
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
        if len(others) >= MAX_FINISHED and self.number in _jobs:
            del _jobs[min(others, key=lambda job: (not job.was_read, job.ending)).number]

    def last_line(self) -> bytes:
        """Returns the start of the last line that it printed."""
        latest = as_seen(self.log[-1][2][-2048:]) if self.log else b""
        return latest.rstrip().rpartition(b"\n")[2][:200]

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
    """Copies a job's output to an operation until the job ends, or output comes, or the wait is over.

    In the `foreground`, it stands for a plain call that becomes a job only if it takes long. A `readable` one
    is a model's: it reports progress, and does not return in the middle of a burst of output.
    """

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
        self._displays_passed = 0
        self._progress: Timer | None = None
        if operation.arguments.get("readable"):
            self._progress = loop.call_later(_PROGRESS_EVERY_S, self._report_progress)
        operation.on_stop = self._stop_work if operation.arguments.get("foreground") else self._finish
        operation.on_drain = self._catch_up
        if operation.arguments.get("follow"):
            operation.emit("job", pack([job.describe()["pid"] or 0, bool(job.arguments.get("terminal"))]))
        job.readers.append(self)
        self.pump()

    def _stop_work(self) -> None:
        self._job.stop("cancelled")

    def _report_progress(self) -> None:
        if not self._operation.full:
            self._operation.emit("progress", self._job.last_line())
        self._progress = loop.call_later(_PROGRESS_EVERY_S, self._report_progress)

    def _pass_displays_up_to(self, offset: int) -> None:
        for shown_at in itertools.islice(self._job.display_offsets.values(), self._displays_passed, None):
            if shown_at > offset:
                break
            self._displays_passed += 1
            self._output.note_display()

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
            self._pass_displays_up_to(start)
            self._output.write(stream, data[max(0, self.offset - start) :])
            self.offset = start + len(data)
        if job.result is not None:
            self._finish()
        elif self._until_output and self.offset > self._start:
            self._return_output()

    def _return_output(self) -> None:
        if not self._operation.arguments.get("readable"):
            self._finish()
            return
        self._until_output = False
        self._timer.cancel()
        self._timer = loop.call_later(min(_LINGER_S, self._operation.arguments["wait_s"]), self._finish)

    def _finish(self) -> None:
        job = self._job
        self._timer.cancel()
        if self._progress:
            self._progress.cancel()
        job.readers.remove(self)
        if not self._operation.stop_reason:
            job.taken = self.offset
        ended = job.result is not None and self.offset == job.end
        if ended:
            job.was_read = True
            self._pass_displays_up_to(job.end)
            if self._operation.arguments.get("foreground"):
                del _jobs[job.number]
            for stream, data in job.closing_output:
                if stream.startswith("display:"):
                    self._operation.emit(stream, data)
                else:
                    self._output.write(stream, data)
        state = {"kind": job.arguments["kind"], "offset": self.offset, "missed": self._missed, "ended": ended}
        state |= {"number": job.number, "is_queued": cells.is_queued(job)}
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
    """Starts a job. With `follow` or `foreground`, the same operation also reads its output."""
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
    if operation.arguments.get("follow") or operation.arguments.get("foreground"):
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
