"""Defines the subcommands that set up, check, start and stop the daemon."""

import os
import signal
import sys
from contextlib import closing, suppress

import click

from vmpool.cli import nodes
from vmpool.cli.common import (
    config_option,
    json_option,
    needs_linux,
    pool_option,
    print_json,
    print_table,
    send,
    stop_on_signals,
)
from vmpool.client import admin_calls
from vmpool.client.blocking import Transport
from vmpool.client.call import raw
from vmpool.errors import AtCapacity, DaemonUnavailable, HostError, VmpoolError
from vmpool.text import printable

_RESTART_S = 120

_verbose_option = click.option("-v", "--verbose", is_flag=True, help="Log more.")


@click.command()
@config_option
@click.option("--refresh", is_flag=True, help="Build the images and the kernel again, with current packages.")
@click.option(
    "--build-only", is_flag=True, help="Only fill the cache, for other hosts. No sandbox is started."
)
def setup(config_path: str | None, refresh: bool, build_only: bool) -> None:
    """Get the runtime and build the images. It is safe to interrupt and to run again."""
    from vmpool.admin.setup import set_up
    from vmpool.cli.progress import ProgressLines
    from vmpool.config import load_config

    stop_on_signals()
    set_up(load_config(config_path), ProgressLines(), refresh, build_only)


@click.command()
@config_option
@json_option
def doctor(config_path: str | None, as_json: bool) -> None:
    """Check the host, with a remedy for each finding."""
    from vmpool.admin.doctor import examine

    findings = list(examine(config_path))
    healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": [vars(finding) for finding in findings]})
    else:
        for finding in findings:
            click.echo(f"{finding.level:8}{finding.check}: {finding.message}")
            if finding.remedy:
                click.echo(f"{'':8}{finding.remedy}")
    sys.exit(0 if healthy else 1)


@click.command()
@config_option
@_verbose_option
@click.option("--on-demand", "idle_exit_s", type=float, hidden=True)
def serve(config_path: str | None, verbose: bool, idle_exit_s: float | None) -> None:
    """Run the daemon in the foreground. SIGTERM pauses its sandboxes, and SIGHUP reloads it."""
    if sys.platform != "linux":
        raise needs_linux("serve")
    # Until the daemon can reload, this would end it.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def tell_starter(problem: str = "") -> None:
        """The client that started this daemon waits for stdout to close."""
        if idle_exit_s:
            with suppress(OSError):
                os.write(1, problem.encode(errors="replace"))
            os.dup2(2, 1)

    try:
        from vmpool.config import load_config
        from vmpool.daemon.serve import serve
        from vmpool.host.journal import start_logging
        from vmpool.host.user_namespaces import require_user_namespaces

        start_logging(verbose)
        if os.geteuid() != 0:
            require_user_namespaces()
        path = config_path and os.path.abspath(config_path)
        sys.exit(serve(lambda: load_config(path), tell_starter, idle_exit_s))
    except VmpoolError as error:
        tell_starter(str(error))
        raise


@click.command()
def reload() -> None:
    """Make the daemon read its configuration again. If that fails, the old one stays in force."""
    outcome = send(admin_calls.reload())
    if outcome["rolled"]:
        click.echo(f"These pools have new clones: {', '.join(outcome['rolled'])}.")
    if outcome["need_restart"]:
        click.echo(f"A change to these takes a restart: {', '.join(outcome['need_restart'])}.")


@click.command()
@click.option(
    "--timeout", "wait_s", default=300.0, metavar="SECONDS", help="Wait this long. By default, 300."
)
@click.option("--cancel", is_flag=True, help="Take new sandboxes again.")
def drain(wait_s: float, cancel: bool) -> None:
    """Take no new sandbox, and wait until none runs."""
    if left := send(admin_calls.drain(wait_s, cancel)):
        raise HostError(
            f"{left} sandboxes still run after {wait_s:g} s, and the daemon goes on draining. "
            "Wait again, or save them with `vmpool stop`."
        )


@click.command()
@click.option("--pause/--kill", default=True, help="Pause the sandboxes, as by default, or destroy them.")
def stop(pause: bool) -> None:
    """Stop the daemon. Its sandboxes are paused, and resume at their next call."""
    import select

    from vmpool import deadlines

    with closing(Transport()) as transport:
        pid = transport.send(admin_calls.stop(pause))
        # Off Linux, a socket can only have been forwarded from another host.
        if transport.is_remote or sys.platform != "linux":
            return
    from vmpool.host.syscalls import pidfd_open

    with suppress(ProcessLookupError):
        if not select.select([pidfd_open(pid)], [], [], 3 * deadlines.TEARDOWN_S)[0]:
            raise HostError(f"The daemon, pid {pid}, is still stopping. See its log.")


@click.command()
def restart() -> None:
    """Start a new daemon, as after an upgrade. It adopts the sandboxes, which go on running."""
    import time

    from vmpool import deadlines

    with closing(Transport(reconnect_s=0)) as transport:
        asked_at = time.monotonic()
        transport.send(admin_calls.restart())
        while (waited_s := time.monotonic() - asked_at) < _RESTART_S * deadlines.SCALE:
            with suppress(DaemonUnavailable, AtCapacity):
                state = transport.send(admin_calls.status())
                if not state["draining"] and state["uptime_s"] < time.monotonic() - asked_at:
                    return
            time.sleep(0.1)
    raise HostError(f"No daemon is back after {waited_s:.0f} s. The sandboxes wait for one. See its log.")


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the pools, and a cluster's nodes."""
    state = send(admin_calls.status())
    if as_json:
        print_json(state)
        return
    for line in nodes.table(state):
        click.echo(line)
    columns = ("runtime", "template", "ready", "starting", "waiting", "sandboxes")
    pools = state["pools"].items()
    print_table(["POOL", *map(str.upper, columns)], ([name, *map(pool.get, columns)] for name, pool in pools))
    for name, pool in pools:
        click.echo(f"{name}: {pool['runtime']} {pool['runtime_version']}, because {pool['runtime_reason']}.")
        for problem in filter(None, (pool["last_error"], pool["roll_error"])):
            click.echo(f"{name}: {printable(problem)}")
    if state["listen"]:
        click.echo(f"MCP over HTTP: {'https' if state['tls'] else 'http'}://{state['listen']}/mcp")
    if state["audit_error"]:
        click.echo(f"THE AUDIT LOG CANNOT BE WRITTEN: {state['audit_error']}.")
    if state["draining"]:
        click.echo("The daemon is draining, and takes no new sandbox.")


@click.command()
@pool_option
@click.option(
    "--workspace",
    metavar="DIR",
    help="Start the sandbox in a copy of this folder, without what Git ignores.",
)
@click.option("--output", type=click.Path(file_okay=False), metavar="DIR", help="Where export_file writes.")
@click.option("--sandbox", metavar="ID", help="Use this sandbox, and leave it running.")
@click.option(
    "--wait",
    type=click.FloatRange(1, 86_400),
    metavar="SECONDS",
    help="How long a call may take before its work goes on as a job.",
)
@_verbose_option
def mcp(
    pool: str | None,
    workspace: str | None,
    output: str | None,
    sandbox: str | None,
    wait: float | None,
    verbose: bool,
) -> None:
    """Serve MCP over stdio."""
    import shutil
    from pathlib import Path

    from vmpool.client.awaitable import AsyncTransport
    from vmpool.host.journal import start_logging

    # No shell expands `~` in a client's configuration.
    folder, exports = (Path(path).expanduser() if path else None for path in (workspace, output))
    if sandbox and (folder or pool):
        raise click.UsageError(
            "--workspace and --pool are for a new sandbox. `vmpool cp` fills one that exists."
        )
    if folder and not folder.is_dir():
        raise click.UsageError(f"--workspace: {printable(str(folder))} is not a directory.")
    if folder and not shutil.which("git"):
        raise click.UsageError("--workspace needs git on PATH, to tell what is ignored.")
    start_logging(verbose)
    # Before the slow import, so that a host that is not set up says so at once.
    with closing(Transport(may_start=True)) as transport:
        if sandbox:
            transport.send(raw("get", sandbox=sandbox))
    from vmpool.fronts.mcp.stdio import StdioOptions, serve_stdio

    serve_stdio(AsyncTransport(may_start=True), StdioOptions(pool, sandbox, folder, exports, wait))
