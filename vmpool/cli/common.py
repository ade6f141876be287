"""Holds the options and the output that several subcommands share."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import wraps
from typing import Any, TypeVar

import click

from vmpool.client import admin_calls
from vmpool.client.blocking import Transport
from vmpool.client.call import Call
from vmpool.errors import HostError, VmpoolError
from vmpool.text import printable

T = TypeVar("T")


def pairs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    """Parses an option's NAME=VALUE arguments, and returns None if there are none."""
    for value in values:
        if "=" not in value:
            raise click.BadParameter(f"write NAME=VALUE, not {printable(value, 60)}")
    return dict(value.split("=", 1) for value in values) or None


config_option = click.option("--config", "config_path", metavar="FILE", help="The configuration file.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
pool_option = click.option("--pool", metavar="NAME", help="The pool to take the sandbox from.")
user_option = click.option(
    "-u", "--user", metavar="NAME", help="Act as this user of the sandbox, such as root."
)
timeout_option = click.option(
    "--timeout", "timeout_s", type=float, metavar="SECONDS", help="Stop it after this long."
)
env_option = click.option(
    "-e", "--env", multiple=True, callback=pairs, metavar="NAME=VALUE", help="Set a variable."
)
label_option = click.option(
    "--label", "labels", multiple=True, callback=pairs, metavar="NAME=VALUE", help="Label it."
)


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `tenant` and `labels`."""
    by_label = click.option(
        "--label", "labels", multiple=True, callback=pairs, metavar="NAME=VALUE", help="Only with this label."
    )
    return click.option("--tenant", metavar="NAME", help="Only this tenant's.")(by_label(command))


def network_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `allow` and `deny`, as the daemon takes them."""

    @click.option("--allow", multiple=True, metavar="RULE", help="Allow only this, of what the pool allows.")
    @click.option("--deny", multiple=True, metavar="RULE", help="Deny this.")
    @click.option("--no-network", is_flag=True, help="Allow nothing.")
    @wraps(command)
    def with_rules(allow: tuple[str, ...], deny: tuple[str, ...], no_network: bool, **others: object) -> None:
        if allow and no_network:
            raise click.UsageError("Give either --allow or --no-network.")
        command(allow=[] if no_network else list(allow) or None, deny=list(deny) or None, **others)

    return with_rules


def use_this_hosts_daemon() -> None:
    """Ignores `VMPOOL_URL` and `VMPOOL_TOKEN`, for a command that works on this host's state directory."""
    for name in ("VMPOOL_URL", "VMPOOL_TOKEN"):
        os.environ.pop(name, None)


def send(call: Call[T], may_start: bool = False) -> T:
    """Makes one call to a daemon that is running, or with `may_start` to one that it starts."""
    with closing(Transport(may_start=may_start)) as transport:
        return transport.send(call)


@contextmanager
def own_sandbox(transport: Transport, **options: Any) -> Iterator[str]:
    """Creates a sandbox that is tied to the connection, and yields its id.

    If a restart of the daemon breaks the tie, the end of the block kills it.
    """
    sandbox = transport.send(admin_calls.create(tied=True, **options))["id"]
    try:
        yield sandbox
    finally:
        if transport.has_lost_a_tie():
            with suppress(VmpoolError):
                transport.send(admin_calls.kill(sandbox))


def stop_on_signals() -> None:
    """Makes a request to end unwind and clean up, as Ctrl-C does."""
    # A shell starts a background job with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, _interrupt)


def _interrupt(*_: object) -> None:
    signal.raise_signal(signal.SIGINT)


def needs_linux(command: str) -> HostError:
    """Returns the error for a command that works on the daemon's host, where no daemon can run."""
    return HostError(f"`vmpool {command}` works only on Linux. Run it on the daemon's host.")


def print_json(value: object) -> None:
    """Prints a value as indented JSON."""
    import json

    click.echo(json.dumps(value, indent=2))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Returns a table's lines, with the columns aligned and the cells made printable."""
    lines = [list(header), *([printable(str(cell), 200) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints rows in aligned columns."""
    click.echo("\n".join(table(header, rows)))


def pass_on(stream: str, data: bytes) -> None:
    """Writes a guest's output as it is, as a local program's would be."""
    target = sys.stdout.buffer if stream == "stdout" else sys.stderr.buffer
    target.write(data)
    target.flush()


def complain(text: str) -> None:
    """Prints text to stderr, with its control characters escaped."""
    for line in text.splitlines():
        click.echo(printable(line.expandtabs(), 10_000), err=True)
