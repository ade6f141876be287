"""Defines `vmpool token`. Where no local daemon runs, it works on the state directory."""

import os
import sys
import time
from contextlib import closing, suppress
from typing import Any, TypeVar

import click

from vmpool import paths
from vmpool.cli import common
from vmpool.client import admin_calls
from vmpool.client.blocking import Transport
from vmpool.client.call import Call
from vmpool.client.locate import is_remote
from vmpool.errors import DaemonUnavailable, HostError
from vmpool.rpc.admin_results import TokenSummary

T = TypeVar("T")


def _send(call: Call[T]) -> T:
    """Makes a call on tokens: through the daemon, which records it, or else on the store."""
    if sys.platform != "linux" or is_remote(os.environ.get("VMPOOL_URL") or None):
        return common.send(call)
    with suppress(DaemonUnavailable):
        return _through_the_daemon(call)
    from pathlib import Path

    from vmpool.rpc import requests
    from vmpool.service.auth.tokens import Tokens, rights_of
    from vmpool.service.store import Store

    if os.geteuid() != 0 and not os.path.exists(paths.state_dir() + "/state.db"):
        raise HostError("This user has no daemon, and managing the system's tokens needs root. Use sudo.")
    with closing(Store(Path(paths.state_dir()))) as store:
        if store.execute("SELECT 1 FROM members"):
            common.complain("No daemon is running here. The other nodes hear of this when it starts.")
        result: Any = None
        if call.method == "token.create":
            request = requests.parse(requests.NewToken, call.parameters)
            result = Tokens(store).create(request.name, rights_of(request))
        elif call.method == "token.revoke":
            Tokens(store).revoke(call.parameters["name"])
        else:
            return call.parse(Tokens(store).describe_all())
    _record(call, os.geteuid())
    return call.parse(result)


def _record(call: Call[Any], uid: int) -> None:
    """Adds a change to the audit log, which no daemon is writing."""
    import asyncio

    from vmpool.audit.log import AuditLog
    from vmpool.config import LiveConfig, load_config
    from vmpool.daemon.endpoints import locked_state

    async def record() -> None:
        with locked_state() as state_dir:
            log = AuditLog(LiveConfig(load_config()), state_dir)
            fields = {"for_tenant" if name == "tenant" else name: value for name, value in given.items()}
            try:
                log.add_before_work("call", tenant=f"uid:{uid}", front="state", method=call.method, **fields)
            finally:
                await log.close()

    given = {name: value for name, value in call.parameters.items() if value}
    try:
        asyncio.run(record())
    except HostError as error:
        common.complain(f"This is not in the audit log. {error}")


def _through_the_daemon(call: Call[T]) -> T:
    """Makes the call as this user, through the daemon of this state directory."""
    os.environ.pop("VMPOOL_TOKEN", None)
    with closing(Transport(f"unix://{paths.state_socket()}", reconnect_s=0)) as transport:
        return transport.send(call)


@click.group()
def token() -> None:
    """Manage the bearer tokens that HTTP callers need."""


@token.command()
@click.argument("name")
@click.option("--tenant", help="Whose sandboxes it reaches. By default, NAME.")
@click.option(
    "--pool",
    "pools",
    multiple=True,
    metavar="NAME",
    help="A pool that it may use. By default, those without secrets or a snapshot.",
)
@click.option("--ttl", "ttl_s", type=float, metavar="SECONDS", help="Let it expire after this long.")
@click.option("--sandbox", metavar="ID", help="Let it reach only this sandbox.")
@click.option(
    "--label",
    "labels",
    multiple=True,
    callback=common.pairs,
    metavar="NAME=VALUE",
    help="Let it reach only sandboxes with this label.",
)
@click.option("--allow-list", "may_list", is_flag=True, help="Let it list its tenant's sandboxes.")
@click.option("--allow-build", "may_build", is_flag=True, help="Let it make templates and volumes.")
@click.option("--admin", is_flag=True, help="Let it reach every tenant's sandboxes, and run the daemon.")
@click.option("--metrics", "metrics_only", is_flag=True, help="Let it read /metrics, and nothing else.")
def create(pools: tuple[str, ...], **options: Any) -> None:
    """Print a new token. It is stored hashed, and cannot be shown again."""
    click.echo(_send(admin_calls.create_token(pools=list(pools) or None, **options)))


def _grants(entry: TokenSummary) -> str:
    kind = ""
    if entry["admin"]:
        kind = "admin"
    elif entry["metrics_only"]:
        kind = "metrics"
    elif entry["may_list"]:
        kind = "list"
    builds = "build" if entry.get("may_build") else ""
    labels = (f"{name}={value}" for name, value in entry["labels"].items())
    return ",".join(filter(None, (kind, builds, entry["sandbox"], *labels))) or "-"


def _moment(seconds: float | None) -> str:
    return "never" if seconds is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


@token.command("list")
@common.json_option
def list_tokens(as_json: bool) -> None:
    """List the tokens."""
    found = _send(admin_calls.list_tokens())
    if as_json:
        common.print_json(found)
        return
    rows = (
        (
            entry["name"],
            entry["tenant"],
            ",".join(entry["pools"] or ["all" if entry["admin"] else "open"]),
            _grants(entry),
            _moment(entry["created_at"]),
            _moment(entry["expires_at"]),
        )
        for entry in found
    )
    common.print_table(["NAME", "TENANT", "POOLS", "GRANTS", "CREATED", "EXPIRES"], rows)


@token.command()
@click.argument("name")
def revoke(name: str) -> None:
    """End a token, the tokens that it minted, and their running calls."""
    _send(admin_calls.revoke_token(name))
