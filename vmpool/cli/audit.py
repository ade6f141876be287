"""Defines `vmpool audit`, `baseline` and `quarantine`."""

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from vmpool import paths
from vmpool.cli import common
from vmpool.client import admin_calls
from vmpool.client.locate import is_remote
from vmpool.errors import BadRequest, HostError
from vmpool.text import printable

if TYPE_CHECKING:
    from pathlib import Path

_directory_option = click.option("--directory", metavar="PATH", help="Read a copy of a log.")


def _log(directory: str | None) -> "Path":
    from pathlib import Path

    if sys.platform != "linux" and not directory:
        raise common.needs_linux("audit")
    path = Path(directory or os.path.join(paths.state_dir(), "audit"))
    if not os.access(path, os.R_OK):
        raise HostError(
            f"There is no audit log that this user may read at {path}. For the system's, use sudo."
        )
    return path


def _print(records: Iterable[dict[str, Any]], as_json: bool, *leave_out: str) -> int:
    import json

    from vmpool.audit.reading import in_words

    count = 0
    for count, record in enumerate(records, 1):  # noqa: B007
        click.echo(json.dumps(record, separators=(",", ":")) if as_json else in_words(record, leave_out))
    return count


@click.group()
def audit() -> None:
    """Read and check the audit log."""


@audit.command()
@click.option("-n", "--lines", default=20, type=click.IntRange(0), help="How many records.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing new ones.")
@common.json_option
@_directory_option
def tail(lines: int, follow: bool, as_json: bool, directory: str | None) -> None:
    """Print the latest records."""
    from vmpool.audit import reading

    _print(reading.tail(_log(directory), lines, follow), as_json)


@audit.command()
@click.argument("sandbox", metavar="[ID]", required=False)
@common.filter_options
@click.option("-n", "most", default=1000, type=click.IntRange(1), help="List this many of the latest.")
@common.json_option
@_directory_option
def show(sandbox: str | None, as_json: bool, directory: str | None, **wanted: Any) -> None:
    """Print all that happened to a sandbox, in order. With --label or --tenant, list those that match."""
    if bool(sandbox) == bool(wanted["labels"] or wanted["tenant"]):
        raise click.UsageError("Give either an ID, or --label or --tenant.")
    # Reading the files needs no daemon, but finds only this host's records.
    asks_daemon = not directory and is_remote(os.environ.get("VMPOOL_URL"))
    if not sandbox:
        from vmpool.audit.search import with_labels

        call = admin_calls.find_in_audit(**wanted)
        _list(common.send(call) if asks_daemon else [with_labels(_log(directory), **wanted)], as_json)
        return
    from vmpool import ids
    from vmpool.audit import reading

    sandbox = ids.without_secret(sandbox)
    records = _from_daemon(sandbox) if asks_daemon else reading.of_sandbox(_log(directory), sandbox)
    if not _print(records, as_json, "sandbox"):
        raise BadRequest(f"The audit log has nothing on {printable(sandbox, 40)}. Check the id.")


def _from_daemon(sandbox: str) -> list[dict[str, Any]]:
    import json

    parts = common.send(admin_calls.read_audit(sandbox))
    if left_out := sum(part["left_out"] for part in parts):
        common.complain(f"vmpool: {left_out:,} earlier records are left out. Read them on the daemon's host.")
    records = [json.loads(line) for part in parts for line in part["lines"].splitlines()]
    return sorted(records, key=lambda record: record["time"])


def _list(parts: list[dict[str, Any]], as_json: bool) -> None:
    found = sorted((box for part in parts for box in part["sandboxes"]), key=lambda box: box["started_at"])
    if left_out := sum(part["left_out"] for part in parts):
        common.complain(f"vmpool: {left_out:,} earlier sandboxes are left out. Raise -n to see them.")
    if as_json:
        _print(found, as_json=True)
        return
    header = ("ID", "TENANT", "POOL", "STARTED", "ENDED", "RUNS", "WALL_S", "CPU_S", "PEAK_MIB")
    rows = (
        (
            *(box[name] or "-" for name in ("id", "tenant", "pool", "started_at", "ended")),
            box["runs"],
            *(f"{box['usage'][name]:.2f}" for name in ("wall_s", "cpu_s", "peak_memory_mib")),
        )
        for box in found
    )
    common.print_table(header, rows)


@audit.command()
@_directory_option
def checkpoint(directory: str | None) -> None:
    """Print the latest signed checkpoint, to keep where this host cannot change it."""
    import itertools

    from vmpool.audit import reading

    found = (record for record in reading.latest(_log(directory)) if record["type"] == "checkpoint")
    if not _print(itertools.islice(found, 1), as_json=True):
        raise HostError("The log has no checkpoint yet. One is made each minute, and at a stop.")


@audit.command()
@click.option(
    "--checkpoint", "kept", type=click.Path(exists=True, dir_okay=False), help="Checkpoints kept elsewhere."
)
@_directory_option
def verify(kept: str | None, directory: str | None) -> None:
    """Check that no record was changed, removed or moved. Exits with 1 if one was."""
    from pathlib import Path

    if sys.platform == "win32":
        raise common.needs_linux("audit verify")
    from vmpool.audit.verify import Verification, read_checkpoints

    verdict = Verification(_log(directory), read_checkpoints(Path(kept)) if kept else [])
    for line in (*verdict.problems, *verdict.notes):
        click.echo(line)
    state = "NOT INTACT" if verdict.problems else "intact"
    click.echo(f"The log is {state}: {verdict.records} records, {verdict.checkpoints} checkpoints.")
    if not (kept or verdict.problems):
        click.echo("Without --checkpoint, a cut end or a rewrite by root cannot be seen.")
    sys.exit(bool(verdict.problems))


@click.command()
@click.argument("template")
@click.option("--relearn", is_flag=True, help="Forget it, and learn from the next sandboxes.")
def baseline(template: str, relearn: bool) -> None:
    """Print the programs and destinations that are usual for a template, as JSON."""
    common.print_json(common.send(admin_calls.baseline(template, relearn)))


@click.command()
@click.option("--reason", default="an operator asked for it", help="What its caller is told.")
@common.filter_options
@click.argument("sandboxes", metavar="[ID...]", nargs=-1)
def quarantine(sandboxes: tuple[str, ...], **options: Any) -> None:
    """Cut sandboxes off and save them as evidence, which only an admin can resume or kill."""
    outcomes = common.send(admin_calls.quarantine(list(sandboxes) or None, **options))
    for sandbox, problem in outcomes.items():
        click.echo(sandbox)
        if problem:
            common.complain(f"vmpool: {sandbox} is frozen in memory, and could not be saved. {problem}")
    sys.exit(any(outcomes.values()))
