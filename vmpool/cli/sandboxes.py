"""The subcommands that create, list and kill sandboxes."""

import time
from contextlib import closing
from typing import Any

import click

from vmpool.cli import common
from vmpool.client.blocking import Transport
from vmpool.client.call import raw
from vmpool.errors import SandboxGone


@click.command()
@common.pool_option
@common.env_option
@common.label_option
@click.option(
    "--idle-timeout", "idle_timeout_s", type=float, metavar="SECONDS", help="Kill it when unused so long."
)
@click.option("--max-lifetime", "max_lifetime_s", type=float, metavar="SECONDS", help="Kill it at this age.")
def create(**options: Any) -> None:
    """Create a sandbox, and print its id."""
    with closing(Transport(may_start=True)) as transport:
        click.echo(transport.send(raw("create", **options))["id"])


@click.command()
@common.json_option
def ls(as_json: bool) -> None:
    """List sandboxes."""
    with closing(Transport()) as transport:
        found = transport.send(raw("list"))
    if as_json:
        common.print_json(found)
        return
    rows = (
        (
            *(box[key] for key in ("id", "pool", "runtime", "tenant")),
            f"{time.time() - box['created_at']:.0f}s",
            ",".join(f"{name}={value}" for name, value in box["labels"].items()),
        )
        for box in found
    )
    common.print_table(["ID", "POOL", "RUNTIME", "TENANT", "AGE", "LABELS"], rows)


@click.command()
@click.argument("sandboxes", metavar="ID...", nargs=-1, required=True)
def kill(sandboxes: tuple[str, ...]) -> None:
    """Destroy sandboxes."""
    unknown = []
    with closing(Transport()) as transport:
        for sandbox in sandboxes:
            try:
                transport.send(raw("kill", sandbox=sandbox))
            except SandboxGone as error:
                unknown.append(str(error))
    if unknown:
        raise SandboxGone(" ".join(unknown))


COMMANDS = (create, ls, kill)
