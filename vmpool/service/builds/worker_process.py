"""Runs a job's worker: without a network, within a cgroup, and no longer than the daemon."""

import asyncio
import logging
import os
import sys
from pathlib import Path
from typing import Any

from vmpool import errors
from vmpool.errors import BadRequest, HostError
from vmpool.host import cgroups
from vmpool.host.capabilities import lacking
from vmpool.host.programs import find_program
from vmpool.host.tasks import in_thread, uncancellable
from vmpool.rpc import wire
from vmpool.rpc.build_worker import Order
from vmpool.service.builds.job import Emit, Job, pass_on
from vmpool.text import printable

log = logging.getLogger(__name__)

_LIMITS = cgroups.Limits(memory_mib=2048, cpus=1, tasks=256)
_CAPABILITIES = "CHOWN DAC_OVERRIDE FOWNER FSETID MKNOD NET_ADMIN SETFCAP SETPCAP SYS_ADMIN SYS_CHROOT"
_LOG = "worker.log"


def _group_of(scratch: Path) -> cgroups.Cgroup | None:
    return cgroups.Cgroup.named(f"vmpool-build-{scratch.name}") if cgroups.available() else None


def check_host() -> None:
    """Raises unless this daemon can confine a worker and its tools, and those can give files their owners."""
    if os.geteuid() != 0:
        raise HostError("Making a template or a volume needs a daemon that runs as root.")
    if missing := lacking(_CAPABILITIES.split()):
        raise HostError(f"To make templates and volumes, grant the daemon {', '.join(missing)}.")


async def run_worker(job: Job, order: Order, emit: Emit) -> Any:
    """Returns a worker's result, or raises its error. The worker has ended by then, whatever happens."""
    group = _group_of(job.scratch)
    tied = (find_program("setpriv"), "--pdeathsig=KILL", find_program("unshare"), "--net")
    with (job.scratch / _LOG).open("wb") as complaints:
        process = await asyncio.create_subprocess_exec(
            *(*tied, sys.executable, "-P", "-m", "vmpool.building.worker"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=complaints,
            # The daemon's own variables may hold its secrets.
            env={name: value for name, value in os.environ.items() if _is_harmless(name)},
            start_new_session=True,
        )
    assert process.stdin
    assert process.stdout
    try:
        job.worker_pid = process.pid
        if group:
            await in_thread(lambda: _confine(process.pid, group))
        process.stdin.write(order.model_dump_json().encode())
        process.stdin.close()
        return await _read_outcome(process.stdout, emit)
    except asyncio.IncompleteReadError:
        raise _sudden_end(job, group) from None
    finally:
        job.worker_pid = None
        if process.returncode is None:
            process.kill()
        # Reading on lets the pipe close, which the process's end waits for.
        await uncancellable(asyncio.gather(process.stdout.read(), process.wait()))


async def remove_traces(scratch: Path) -> None:
    """Removes a job's processes and files, even those of an earlier daemon's."""
    if group := _group_of(scratch):
        await in_thread(group.remove)
    # An image's tree may be deeper than `shutil.rmtree` can go.
    removal = await asyncio.create_subprocess_exec(find_program("rm"), "-rf", "--one-file-system", scratch)
    await removal.wait()


def _is_harmless(variable: str) -> bool:
    return variable in ("PATH", "LANG", "SSL_CERT_FILE", "VMPOOL_TIME_SCALE") or variable.startswith("PYTHON")


def _confine(pid: int, group: cgroups.Cgroup) -> None:
    group.create(_LIMITS)
    for file in group.procs_files:
        Path(file).write_text(str(pid))


async def _read_outcome(frames: asyncio.StreamReader, emit: Emit) -> Any:
    while True:
        length = int.from_bytes(await frames.readexactly(4))
        kind, *rest = wire.unpack(await frames.readexactly(length))
        if kind == wire.RESULT:
            return rest[0]
        if kind == wire.ERROR:
            raise errors.from_wire(rest[0])
        await pass_on(emit, *rest)


def _sudden_end(job: Job, group: cgroups.Cgroup | None) -> errors.VmpoolError:
    if group and group.ran_out_of_memory():
        return BadRequest(
            f"Reading what was sent or pulled took more than {_LIMITS.memory_mib} MiB of memory."
        )
    last_line = printable((job.scratch / _LOG).read_bytes().strip().rpartition(b"\n")[2], 300)
    log.error("The worker for the %s `%s` stopped: %s", job.key.kind, job.key.name, last_line)
    return HostError(f"Cannot make the {job.key.kind} `{job.key.name}`: its worker stopped. {last_line}")
