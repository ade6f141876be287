"""Starts the agent."""

import os
from contextlib import suppress
from functools import partial

from guest_agent import (
    accounts,
    cells,
    commands,
    connections,
    files,
    jobs,
    machine,
    memory,
    network,
    processes,
    sudo_service,
    tunnel,
)
from guest_agent.channel import listen_on_vsock
from guest_agent.kernel_events import kernel_events
from guest_agent.layout import TUNNEL_VSOCK_PORT, VSOCK_PORT
from guest_agent.libc import keep_freed_memory, system_info
from guest_agent.loop import loop
from guest_agent.operation import Operation
from guest_agent.programs import running as programs
from guest_agent.server import Handler, Server


def _report_idleness(operation: Operation) -> None:
    """Reports whether the machine could stand still until the next call, unnoticed by any user work."""
    operation.finish(
        {"idle": not jobs.running() and system_info().threads == 1 + cells.dormant_interpreters()}
    )


def _report_usage(operation: Operation) -> None:
    disk = os.statvfs("/")
    operation.finish({**memory.usage(), "disk_bytes": (disk.f_blocks - disk.f_bfree) * disk.f_frsize})


HANDLERS: dict[str, Handler] = {
    "configure": machine.configure,
    "renew": machine.renew,
    "settle": machine.settle,
    "network": network.connect,
    "idle": _report_idleness,
    "usage": _report_usage,
    "cell": cells.run_cell,
    "context.open": cells.open_context,
    "context.list": cells.list_contexts,
    "context.restart": cells.restart_context,
    "context.close": cells.close_context,
    "command": commands.run_command,
    "job.start": jobs.start,
    "job.read": jobs.read,
    "job.list": jobs.list_all,
    "process.list": jobs.list_processes,
    "job.stop": jobs.stop,
    "job.signal": jobs.send_signal,
    "job.write": jobs.write,
    "job.resize": jobs.resize,
    "program.confine": programs.confine,
    "program.run": programs.run,
    "program.time_out": programs.time_out,
    **files.HANDLERS,
}


def _serve_vsock(server: Server) -> None:
    listen_on_vsock(VSOCK_PORT, server.accept)
    listen_on_vsock(TUNNEL_VSOCK_PORT, tunnel.tunnel.accept)
    kernel_events.start()


def _serve_stdio(server: Server) -> None:
    server.accept(os.dup(0), os.dup(1))
    tunnel.offer_proxy()
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)


def _quiesce(channel: str) -> None:
    tunnel.tunnel.suspend()
    kernel_events.hang_up()
    if channel == "vsock":
        with suppress(OSError):
            connections.note_outside_connections()


def main(channel: str, containers: bool) -> None:
    """Sets the guest up, and serves the host for good."""
    keep_freed_memory()
    if channel == "vsock":
        machine.mount_file_systems(containers)
    machine.prepare_for_children(containers)
    accounts.find_account("root")
    processes.start_reaping()
    sudo_service.listen()
    server = Server(HANDLERS, partial(_quiesce, channel), tunnel.tunnel.resume)
    if channel == "vsock":
        _serve_vsock(server)
    else:
        _serve_stdio(server)
    loop.run_forever()
