"""The client's methods on a job or a watch."""

from collections.abc import Callable

from vmpool.client import results
from vmpool.client.call import Call, void
from vmpool.client.calls import Info, JobState, OnOutput, streamed
from vmpool.client.results import FileEvent, JobOutput


def _job_output(job: JobState) -> Callable[[Info], JobOutput]:
    def parse(fields: Info) -> JobOutput:
        job.running = fields["running"]
        return results.job_output(fields)

    return parse


def read_job(
    job: JobState, offset: int = 0, *, wait_s: float = 0, max_output_bytes: int | None = None
) -> Call[JobOutput]:
    """Returns the job's output from `offset` on. If there is none yet, it waits up to `wait_s` for some.

    Pass the result's `offset` to the next read, to get only what is new.
    """
    parameters = {
        "offset": offset,
        "wait_s": wait_s,
        "until_output": True,
        "max_output_bytes": max_output_bytes,
    }
    return Call("job.read", {**job._address, **parameters}, _job_output(job))


def wait_for_job(
    job: JobState,
    timeout_s: float | None = None,
    *,
    offset: int = 0,
    on_output: OnOutput | None = None,
    max_output_bytes: int | None = None,
) -> Call[JobOutput]:
    """Waits for the job to end, and returns its output from `offset` on.

    If `timeout_s` passes first, the result has `running` set and the job keeps running.
    """
    parameters = {**job._address, "offset": offset, "wait_s": timeout_s, "max_output_bytes": max_output_bytes}
    return streamed("job.read", parameters, _job_output(job), on_output)


def write_to_job(job: JobState, data: str | bytes, *, close: bool = False) -> Call[None]:
    """Writes to the job's standard input or terminal. With `close`, it then ends the input."""
    return void("job.write", **job._address, data=data, close=close)


def signal_job(job: JobState, number: int) -> Call[None]:
    """Sends a signal to each of the job's processes."""
    return void("job.signal", **job._address, signal=int(number))


def resize_job(job: JobState, columns: int, rows: int) -> Call[None]:
    """Changes the size of the job's terminal."""
    return void("job.resize", **job._address, columns=columns, rows=rows)


def stop_job(job: JobState) -> Call[None]:
    """Stops the work: it kills a command's process tree, interrupts a cell, or ends a watch."""
    return void("job.stop", **job._address)


def read_events(job: JobState, wait_s: float = 0) -> Call[list[FileEvent]]:
    """Returns the changes since the last read. If there are none yet, it waits up to `wait_s` for some."""

    def parse(fields: Info) -> list[FileEvent]:
        job._offset = fields["offset"]
        events = fields["events"]
        if fields["truncated"]:
            events = [["overflow", b""], *events]
        return [FileEvent({"kind": kind, "name": results.name_text(name)}) for kind, name in events]

    parameters = {"offset": job._offset, "wait_s": wait_s, "until_output": True, "stream": True}
    return Call("job.read", {**job._address, **parameters}, parse)
