"""Defines `vmpool shell`, an interactive terminal in a sandbox."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress

import click

from vmpool.cli import common
from vmpool.client import admin_calls, calls, job_calls
from vmpool.client.blocking import Transport
from vmpool.errors import CallInterrupted, DaemonUnavailable, HostError, VmpoolError
from vmpool.rpc.admin_results import JobProgress


def _window() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(0)
    return columns or 80, rows or 24


def _forward_keys(transport: Transport, job: calls.JobState) -> None:
    with suppress(VmpoolError, OSError):
        while keys := os.read(0, 1 << 16):
            transport.send(job_calls.write_to_job(job, keys))


@contextmanager
def _fresh_sandbox(transport: Transport, pool: str | None) -> Iterator[str]:
    """Gives a sandbox that ends with the shell. If it is the daemon that leaves, the user's work is kept."""
    sandbox = transport.send(admin_calls.create(pool=pool))["id"]
    is_kept = False
    try:
        yield sandbox
    except (CallInterrupted, DaemonUnavailable):
        is_kept = True
        common.complain(f"To go on in the same sandbox, run `vmpool shell {sandbox}`.")
        raise
    finally:
        if not is_kept:
            with suppress(VmpoolError):
                transport.send(calls.leave(calls.SandboxAddress(sandbox)))


@click.command()
@common.pool_option
@common.user_option
@click.argument("sandbox", metavar="[ID]", required=False)
def shell(sandbox: str | None, pool: str | None, user: str | None) -> None:
    """Open a terminal in a sandbox. Without ID, in a fresh one that ends with the shell."""
    import threading

    if sys.platform == "win32":
        raise HostError(
            "`vmpool shell` needs a Unix terminal. On Windows, use `vmpool exec`, or run it in WSL."
        )
    from vmpool.cli.terminal import raw_terminal

    if not os.isatty(0):
        raise click.UsageError("A shell needs a terminal. In a script, use `vmpool exec`.")
    with (
        closing(Transport(may_start=True)) as transport,
        nullcontext(sandbox) if sandbox else _fresh_sandbox(transport, pool) as sandbox_id,
    ):
        box = calls.SandboxAddress(sandbox_id)
        job = calls.JobState(
            box.id, transport.send(calls.start(box, 'exec "$SHELL" -i', user=user, terminal=_window()))
        )

        def resize(*_: object) -> None:
            with suppress(VmpoolError):
                transport.send(job_calls.resize_job(job, *_window()))

        signal.signal(signal.SIGWINCH, resize)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: sys.exit(128 + received))
        state: JobProgress = {"running": True, "offset": 0, "exit_code": 0}
        try:
            with raw_terminal():
                threading.Thread(target=_forward_keys, args=(transport, job), daemon=True).start()
                while state["running"]:
                    read = admin_calls.stream_job(
                        common.pass_on, sandbox=box.id, job=job.id, offset=state["offset"], max_output_bytes=0
                    )
                    state = transport.send(read)
        except CallInterrupted:
            # Stopping the job would resume the sandbox.
            state["running"] = False
            raise
        finally:
            if state["running"]:
                with suppress(VmpoolError):
                    transport.send(job_calls.stop_job(job))
    sys.exit(state["exit_code"])
