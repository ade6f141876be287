"""The subcommands that set up, check, start and stop the daemon."""

import os
import sys
from contextlib import closing, suppress

import click

from vmpool.cli.common import (
    config_option,
    json_option,
    pool_option,
    print_json,
    print_table,
    stop_on_signals,
)
from vmpool.client.blocking import Transport
from vmpool.client.call import raw
from vmpool.errors import HostError, VmpoolError

_verbose_option = click.option("-v", "--verbose", is_flag=True, help="Log more.")


def _log_to_stderr(verbose: bool) -> None:
    import logging

    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", level="DEBUG" if verbose else "WARNING"
    )
    logging.getLogger("vmpool").setLevel("DEBUG" if verbose else "INFO")
    logging.getLogger("pyroute2").setLevel("WARNING")


@click.command()
@config_option
def setup(config_path: str | None) -> None:
    """Get the runtime and build the images. It is safe to interrupt and to run again."""
    from vmpool.cli.progress import ProgressLines
    from vmpool.config import load_config
    from vmpool.daemon.setup import set_up

    stop_on_signals()
    set_up(load_config(config_path), ProgressLines())


@click.command()
@config_option
@json_option
def doctor(config_path: str | None, as_json: bool) -> None:
    """Check the host, with a remedy for each finding."""
    from vmpool.daemon.doctor import examine

    findings = list(examine(config_path))
    healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": [vars(finding) for finding in findings]})
    for finding in () if as_json else findings:
        click.echo(f"{finding.level:8}{finding.check}: {finding.message}")
        if finding.remedy:
            click.echo(f"{'':8}{finding.remedy}")
    sys.exit(0 if healthy else 1)


@click.command()
@config_option
@_verbose_option
@click.option("--on-demand", "idle_exit_s", type=float, hidden=True)
def serve(config_path: str | None, verbose: bool, idle_exit_s: float | None) -> None:
    """Run the daemon in the foreground."""

    def tell_starter(problem: str = "") -> None:
        """The client that started this daemon waits for stdout to close."""
        if idle_exit_s:
            with suppress(OSError):
                os.write(1, problem.encode(errors="replace"))
            os.dup2(2, 1)

    try:
        from vmpool.config import load_config
        from vmpool.daemon.serve import serve

        _log_to_stderr(verbose)
        serve(load_config(config_path), tell_starter, idle_exit_s)
    except VmpoolError as error:
        tell_starter(str(error))
        raise


@click.command()
def stop() -> None:
    """Stop the daemon, and remove every sandbox that is not paused."""
    import select

    from vmpool import deadlines

    with closing(Transport()) as transport:
        pid = transport.send(raw("stop"))
    with suppress(ProcessLookupError):
        if not select.select([os.pidfd_open(pid)], [], [], 3 * deadlines.TEARDOWN_S)[0]:
            raise HostError(f"The daemon, pid {pid}, is still stopping. See its log.")


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the pools."""
    with closing(Transport()) as transport:
        state = transport.send(raw("status"))
    if as_json:
        print_json(state)
        return
    columns = ("runtime", "template", "ready", "starting", "waiting", "sandboxes")
    pools = state["pools"].items()
    print_table(["POOL", *map(str.upper, columns)], ([name, *map(pool.get, columns)] for name, pool in pools))
    for name, pool in pools:
        click.echo(f"{name}: {pool['runtime']} {pool['runtime_version']}, because {pool['runtime_reason']}.")
        if pool["last_error"]:
            click.echo(f"{name}: {pool['last_error']}")
    if state["listen"]:
        click.echo(f"MCP over HTTP: http://{state['listen']}/mcp")


@click.command()
@pool_option
@_verbose_option
def mcp(pool: str | None, verbose: bool) -> None:
    """Serve MCP over stdio."""
    from vmpool.client.awaitable import AsyncTransport

    _log_to_stderr(verbose)
    transport = AsyncTransport(may_start=True)
    # Before the slow import, so that a host that is not set up says so at once.
    transport.connections.locate()
    from vmpool.fronts.mcp.stdio import serve_stdio

    serve_stdio(transport, pool)


COMMANDS = (setup, doctor, serve, stop, status, mcp)
