"""Defines `vmpool df` and `vmpool prune`."""

import os

import click

from vmpool import paths
from vmpool.cli import common
from vmpool.client import admin_calls
from vmpool.errors import DaemonUnavailable
from vmpool.text import size


@click.command()
@common.json_option
def df(as_json: bool) -> None:
    """Show what takes up the disk in this host's state directory."""
    from dataclasses import asdict
    from pathlib import Path

    from vmpool.admin.disk import measure

    state_dir = Path(paths.state_dir())
    # A directory that cannot be listed must not look empty.
    os.listdir(state_dir)
    kinds = measure(state_dir)
    if as_json:
        common.print_json([asdict(usage) for usage in kinds])
        return
    rows = [
        (usage.kind, "" if usage.count is None else usage.count, size(usage.bytes), "yes" * usage.is_cache)
        for usage in kinds
    ]
    total = ("total", "", size(sum(usage.bytes for usage in kinds)), "")
    common.print_table(["KIND", "COUNT", "SIZE", "CACHE"], [*rows, total])


@click.command()
def prune() -> None:
    """Delete this host's caches. Sandboxes, snapshots, templates and volumes stay."""
    from pathlib import Path

    common.use_this_hosts_daemon()
    try:
        freed = common.send(admin_calls.prune())
    except DaemonUnavailable:
        from vmpool.admin.disk import prune_without_daemon
        from vmpool.cli.progress import ProgressLines

        freed = prune_without_daemon(Path(paths.state_dir()).resolve(), ProgressLines())
    click.echo(f"Freed {size(freed)}.")
