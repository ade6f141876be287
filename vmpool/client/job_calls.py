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
    """Gives the output from `offset` on. If there is none yet, it waits up to `wait_s` for some."""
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
    """Waits for the job's end. After `timeout_s` it returns with `running` set, and the job goes on."""
    parameters = {**job._address, "offset": offset, "wait_s": timeout_s, "max_output_bytes": max_output_bytes}
    return streamed("job.read", parameters, _job_output(job), on_output)


def write_to_job(job: JobState, data: str | bytes, *, close: bool = False) -> Call[None]:
    """Feeds the job's input or terminal. `close` then ends its input."""
    return void("job.write", **job._address, data=data, close=close)


def signal_job(job: JobState, number: int) -> Call[None]:
    """Sends a signal to each of the job's processes."""
    return void("job.signal", **job._address, signal=int(number))


def resize_job(job: JobState, columns: int, rows: int) -> Call[None]:
    return void("job.resize", **job._address, columns=columns, rows=rows)


def stop_job(job: JobState) -> Call[None]:
    """Ends a command's whole process tree, interrupts a cell, or ends a watch."""
    return void("job.stop", **job._address)


def read_events(job: JobState, wait_s: float = 0) -> Call[list[FileEvent]]:
    """Gives the changes since the last read. If there are none yet, it waits up to `wait_s` for some."""

    def parse(fields: Info) -> list[FileEvent]:
        job._offset = fields["offset"]
        events = [["overflow", b""]] * fields["truncated"] + fields["events"]
        return [FileEvent({"kind": kind, "name": results.name_text(name)}) for kind, name in events]

    parameters = {"offset": job._offset, "wait_s": wait_s, "until_output": True, "stream": True}
    return Call("job.read", {**job._address, **parameters}, parse)
