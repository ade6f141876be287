"""Defines `vmpool volume`."""

import time
from contextlib import closing

import click

from vmpool.cli import common
from vmpool.client import image_calls
from vmpool.client.blocking import Transport
from vmpool.text import size


@click.group()
def volume() -> None:
    """Manage read-only data for sandboxes. An admin removes another tenant's as TENANT/NAME."""


@volume.command()
@click.argument("name")
@click.argument("source", metavar="FOLDER", type=click.Path(exists=True))
def create(name: str, source: str) -> None:
    """Store a folder or a tar file, for `vmpool create --volume NAME:PATH`."""
    with closing(Transport(may_start=True)) as transport:
        transport.send(image_calls.create_volume(None, name, source))


@volume.command("list")
@common.json_option
def list_volumes(as_json: bool) -> None:
    """List the volumes."""
    found = common.send(image_calls.list_volumes(None))
    if as_json:
        common.print_json([vars(each) for each in found])
        return
    rows = (
        (
            each.name,
            each.tenant,
            size(each.size),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each.created_at)),
        )
        for each in found
    )
    common.print_table(["NAME", "TENANT", "SIZE", "CREATED"], rows)


@volume.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete a volume. Sandboxes and snapshots that have it keep it."""
    common.send(image_calls.remove_volume(None, name))
