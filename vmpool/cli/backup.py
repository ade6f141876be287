"""Defines `vmpool backup` and `vmpool restore`."""

import os

import click

from vmpool.cli import common
from vmpool.errors import HostError
from vmpool.text import size


@click.command()
@click.option("--without-images", is_flag=True, help="Leave out the directory vmpool-images beside FILE.")
@click.argument("file", type=click.Path())
def backup(file: str, without_images: bool) -> None:
    """Save this host's sandboxes, snapshots, templates, tokens and audit log. The daemon goes on working."""
    from pathlib import Path

    from vmpool.admin.backup.write import back_up
    from vmpool.cli.progress import ProgressLines

    common.stop_on_signals()
    # The backup is of this host's state, whoever the client would otherwise act as.
    os.environ.pop("VMPOOL_TOKEN", None)
    outcome = back_up(Path(file).absolute(), not without_images, ProgressLines())
    common.complain(f"Wrote {file}, of {size(os.path.getsize(file))}.")
    if outcome.images:
        common.complain(f"Keep it with {outcome.images}, which has the images that its sandboxes run on.")
    for sandbox, why in outcome.left_out.items():
        common.complain(f"{sandbox}: {why}")
    if outcome.left_out:
        raise HostError(f"The backup lacks {len(outcome.left_out)} sandboxes, and has all else.")


@click.command()
@click.option("--without-images", is_flag=True, help="Go on even if some saves will lack their images.")
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
def restore(file: str, without_images: bool) -> None:
    """Bring a backup back on a host that has no data of its own, while no daemon runs."""
    from pathlib import Path

    from vmpool.admin.backup import restore as restoring

    common.stop_on_signals()
    restoring.restore(Path(file).absolute(), without_images)
