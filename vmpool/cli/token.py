"""`vmpool token`. It works on the state directory, so the daemon need not be running."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import click

from vmpool import paths
from vmpool.cli import common

if TYPE_CHECKING:
    from vmpool.service.tokens import Tokens


@contextmanager
def _tokens() -> Iterator["Tokens"]:
    from pathlib import Path

    from vmpool.host.programs import require_root
    from vmpool.service.store import Store
    from vmpool.service.tokens import Tokens

    require_root("Managing the daemon's tokens")
    with closing(Store(Path(paths.state_dir()))) as store:
        yield Tokens(store)


@click.group()
def token() -> None:
    """Manage the bearer tokens that HTTP callers need."""


@token.command()
@click.argument("name")
@click.option("--tenant", help="Whose sandboxes it reaches. By default, NAME.")
@click.option(
    "--pool", "pools", multiple=True, metavar="NAME", help="A pool that it may use. By default, all."
)
@click.option("--allow-list", is_flag=True, help="Let it list its tenant's sandboxes.")
@click.option("--admin", is_flag=True, help="Let it reach every tenant's sandboxes.")
def create(name: str, tenant: str | None, pools: tuple[str, ...], allow_list: bool, admin: bool) -> None:
    """Print a new token. It is stored hashed, and cannot be shown again."""
    from vmpool.service.caller import Caller

    with _tokens() as tokens:
        click.echo(tokens.create(name, Caller(tenant or name, frozenset(pools) or None, admin, allow_list)))


@token.command("list")
@common.json_option
def list_tokens(as_json: bool) -> None:
    """List the tokens."""
    with _tokens() as tokens:
        found = tokens.describe_all()
    if as_json:
        common.print_json(found)
        return
    rows = (
        (
            entry["name"],
            entry["tenant"],
            ",".join(entry["pools"] or ["all"]),
            "admin" if entry["admin"] else "list" if entry["may_list"] else "-",
            time.strftime("%Y-%m-%d", time.localtime(entry["created_at"])),
        )
        for entry in found
    )
    common.print_table(["NAME", "TENANT", "POOLS", "GRANTS", "CREATED"], rows)


@token.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Refuse a token from its next request on."""
    with _tokens() as tokens:
        tokens.revoke(name)
