"""Defines `vmpool snapshot`."""

import time

import click

from vmpool.cli import common
from vmpool.client import admin_calls
from vmpool.text import size


@click.group()
def snapshot() -> None:
    """Manage named snapshots. An admin writes another tenant's as TENANT/NAME."""


@snapshot.command()
@click.argument("sandbox", metavar="ID")
@click.argument("name")
def create(sandbox: str, name: str) -> None:
    """Save a sandbox as it is now, for `vmpool create --snapshot NAME`."""
    common.send(admin_calls.snapshot(sandbox, name))


@snapshot.command("list")
@common.json_option
def list_snapshots(as_json: bool) -> None:
    """List the snapshots."""
    found = common.send(admin_calls.list_snapshots())
    if as_json:
        common.print_json(found)
        return
    rows = (
        (
            entry["name"],
            entry["tenant"],
            entry["template"],
            entry["runtime"],
            entry["runtime_version"],
            size(entry["size"]),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["created_at"])),
        )
        for entry in found
    )
    common.print_table(["NAME", "TENANT", "TEMPLATE", "RUNTIME", "VERSION", "SIZE", "CREATED"], rows)


@snapshot.command()
@click.argument("name")
def inspect(name: str) -> None:
    """Print all that is known of a snapshot, as JSON."""
    common.print_json(common.send(admin_calls.get_snapshot(name)))


@snapshot.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete a snapshot. Sandboxes that were created from it go on."""
    common.send(admin_calls.remove_snapshot(name))
