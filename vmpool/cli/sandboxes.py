"""Defines the subcommands that manage sandboxes."""

import time
from contextlib import closing, suppress
from typing import Any

import click

from vmpool.cli import common, nodes
from vmpool.client import admin_calls, calls
from vmpool.client.blocking import Transport
from vmpool.errors import AtCapacity, SandboxGone
from vmpool.rpc.admin_results import SandboxSummary
from vmpool.text import printable

_from_disk_option = click.option(
    "--from-disk", is_flag=True, help="Boot a saved microVM with its files, and without its memory."
)
_old_runtime_option = click.option(
    "--accept-old-runtime", is_flag=True, help="Run it even on a runtime below the minimum version."
)


def _volumes(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    volumes = {}
    for value in values:
        # Docker's users add the mode, which is the only one there is.
        name, _colon, path = value.removesuffix(":ro").partition(":")
        if not path or path in volumes or path.endswith(":rw"):
            raise click.BadParameter(f"write NAME:PATH, with a new PATH, and not {printable(value, 60)}")
        volumes[path] = name
    return volumes or None


@click.command()
@common.pool_option
@common.env_option
@common.label_option
@click.option(
    "--idle-timeout", "idle_timeout_s", type=float, metavar="SECONDS", help="Pause it when unused so long."
)
@click.option("--max-lifetime", "max_lifetime_s", type=float, metavar="SECONDS", help="Kill it at this age.")
@click.option("--snapshot", metavar="NAME", help="Start from this snapshot.")
@click.option("--template", metavar="NAME", help="Start from this template, and not from the pool's own.")
@click.option("--vcpus", type=int, help="Its CPUs, up to the pool's max_vcpus.")
@click.option("--memory-mib", type=int, help="Its memory, up to the pool's max_memory_mib.")
@click.option("--disk-mib", type=int, help="What it may write, up to the pool's max_disk_mib.")
@click.option(
    "--volume", "volumes", multiple=True, callback=_volumes, metavar="NAME:PATH", help="Mount a volume."
)
@_from_disk_option
@_old_runtime_option
@common.network_options
def create(**options: Any) -> None:
    """Create a sandbox, and print its id."""
    with closing(Transport(may_start=True)) as transport:
        click.echo(transport.send(admin_calls.create(**options))["id"])


def _state_of(box: SandboxSummary) -> str:
    if box["quarantine"]:
        return "quarantined"
    return "paused" if box["paused"] else "running"


@click.command()
@common.json_option
@common.filter_options
def ls(as_json: bool, **wanted: Any) -> None:
    """List sandboxes."""
    with closing(Transport()) as transport:
        found = transport.send(admin_calls.list_sandboxes(**wanted))
        # A token with a rate may have spent it on the list.
        with suppress(AtCapacity):
            common.complain("\n".join(nodes.missing(transport.send(admin_calls.status()))))
    if as_json:
        common.print_json(found)
        return
    rows = (
        (
            box["id"],
            box["pool"],
            box["runtime"],
            box["versions"][box["runtime"]],
            box["tenant"],
            _state_of(box),
            f"{time.time() - box['created_at']:.0f}s",
            ",".join(f"{name}={value}" for name, value in box["labels"].items()),
        )
        for box in found
    )
    header = ["ID", "POOL", "RUNTIME", "VERSION", "TENANT", "STATE", "AGE", "LABELS"]
    click.echo("\n".join(nodes.with_nodes(header, rows, found)))


@click.command()
@common.filter_options
@click.argument("sandboxes", metavar="[ID...]", nargs=-1)
def kill(sandboxes: tuple[str, ...], **wanted: Any) -> None:
    """Destroy sandboxes: those that are named, or those that match, whose ids it prints."""
    if bool(sandboxes) == any(value is not None for value in wanted.values()):
        raise click.UsageError("Give either ids, or --tenant or --label.")
    unknown = []
    with closing(Transport()) as transport:
        ids = sandboxes or [box["id"] for box in transport.send(admin_calls.list_sandboxes(**wanted))]
        for sandbox in ids:
            try:
                transport.send(admin_calls.kill(sandbox, spare_evidence=None if sandboxes else True))
            except SandboxGone as error:
                if sandboxes:
                    unknown.append(str(error))
                elif error.reason == "quarantined":
                    common.complain(f"{sandbox} is kept as evidence. To remove it, name it by its id.")
                    continue
            if not sandboxes:
                click.echo(sandbox)
    if unknown:
        raise SandboxGone(" ".join(unknown))


@click.command()
@click.argument("sandbox", metavar="ID")
@click.option("--reset", is_flag=True, help="Start from all that the pool allows. An admin thus lifts a cut.")
@common.network_options
def network(sandbox: str, reset: bool, allow: list[str] | None, deny: list[str] | None) -> None:
    """Show what a sandbox may reach, or replace the lists of rules that you give."""
    with closing(Transport()) as transport:
        if reset or allow is not None or deny is not None:
            transport.send(calls.set_network(calls.SandboxAddress(sandbox), allow, deny=deny, reset=reset))
        info = transport.send(admin_calls.get(sandbox))
    lines = [f"allow {rule}" for rule in info["allow"]]
    lines += [f"deny {rule}" for rule in info["deny"]]
    click.echo("\n".join(lines) if info["allow"] else "no network")


@click.command()
@click.option("--revoke", is_flag=True, help="End the port's URL and its connections.")
@click.argument("sandbox", metavar="ID")
@click.argument("port", type=int)
def url(revoke: bool, sandbox: str, port: int) -> None:
    """Print a private URL to a server in a sandbox."""
    if revoke:
        common.send(admin_calls.revoke_url(sandbox, port))
    else:
        click.echo(common.send(admin_calls.url(sandbox, port)))


@click.command()
@click.argument("sandbox", metavar="ID")
def pause(sandbox: str) -> None:
    """Move a sandbox to disk. Its next call resumes it."""
    common.send(admin_calls.pause(sandbox))


@click.command()
@_from_disk_option
@_old_runtime_option
@click.argument("sandbox", metavar="ID")
def resume(**options: Any) -> None:
    """Bring a paused sandbox back."""
    common.send(admin_calls.resume(**options), may_start=True)


@click.command()
@click.option("-n", "--count", default=1, help="How many copies.")
@click.argument("sandbox", metavar="ID")
def fork(**options: Any) -> None:
    """Copy a sandbox with its variables, files and processes, and print the copies' ids."""
    for child in common.send(admin_calls.fork(**options), may_start=True):
        click.echo(child["id"])
