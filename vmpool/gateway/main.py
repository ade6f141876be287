"""The gateway's process: it gives up root, and then does as the daemon says until the daemon is gone."""

import asyncio
import encodings.idna  # noqa: F401
import itertools
import logging
import os
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import dns.asyncbackend
import dns.rdata
import uvloop

from guest_agent import libc
from vmpool import deadlines
from vmpool.agent.connection import Channel
from vmpool.gateway import authority
from vmpool.gateway.decisions import DecisionReporter
from vmpool.gateway.enforcer import PolicyEnforcer, Unreachable
from vmpool.gateway.outbound import Interception, Outbound
from vmpool.gateway.ports import Ports
from vmpool.gateway.resolver import Resolver
from vmpool.gateway.secrets import Secret
from vmpool.gateway.session import SandboxSession
from vmpool.gateway.streams import Stream, with_timeout
from vmpool.host.journal import start_logging
from vmpool.host.tasks import Tasks
from vmpool.policy.decision import Policy, Rules
from vmpool.sidecar.control import ControlChannel, close_all
from vmpool.sidecar.privileges import GATEWAY_UID, drop_privileges

_REPORT_INBOUND_S = 0.5


def _policy(arguments: dict[str, Any]) -> Policy:
    return Policy(Rules.parse(*arguments["pool_rules"]), Rules.parse(*arguments["own_rules"]))


class Gateway:
    def __init__(self, end: socket.socket) -> None:
        self._control = ControlChannel(end, self._obey, lambda: os._exit(0))
        self._sessions: dict[str, SandboxSession] = {}
        self._new_tunnel = asyncio.Event()
        self._inbound_reported_at: dict[str, float] = {}
        self._tasks = Tasks()
        self._owner_connections: dict[int, asyncio.Future[socket.socket | None]] = {}
        self._numbers = itertools.count()
        self._ending: WeakSet[asyncio.Task[Any]] = WeakSet()

    def _obey(self, message: list[Any], fds: list[int]) -> None:
        number, kind, arguments = message
        try:
            outcome = getattr(self, f"_on_{kind}")(arguments, fds)
        except Exception:
            # Half an order may leave a sandbox with the wrong policy. The next gateway starts clean.
            logging.exception("The order `%s` failed", kind)
            os._exit(1)
        if number:
            self._tasks.start(self._reply(number, outcome))

    async def _reply(self, number: int, outcome: Any) -> None:
        if isinstance(outcome, set):
            if outcome:
                await asyncio.wait(outcome)
            outcome = None
        self._control.send([number, outcome])

    def _on_configure(self, settings: dict[str, Any], fds: list[int]) -> None:
        self._on_reconfigure(settings, fds)
        self._ports = Ports(
            settings["ports_url"],
            self._connect_inbound,
            self._connect_to_owner if settings["in_cluster"] else None,
        )
        # A reload may bring the first secret, when what signing needs can no longer be loaded.
        authority.Authority(authority.create()).context_for("localhost")
        dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
        dns.asyncbackend.set_default_backend("asyncio")
        drop_privileges(GATEWAY_UID)

    def _on_reconfigure(self, settings: dict[str, Any], _: list[int]) -> None:
        """Each sandbox's new terms follow."""
        self._resolver = Resolver(settings["resolvers"], settings["addresses"])
        self._secrets = {name: Secret.parse(fields) for name, fields in settings["secrets"].items()}
        self._interception = settings["authority"] and Interception(
            settings["authority"], settings["trusted"]
        )

    def _on_settle(self, *_: object) -> set[asyncio.Task[Any]]:
        return {task for task in self._ending if not task.done()}

    def _on_listen(self, _: object, fds: list[int]) -> None:
        self._ports.listen(socket.socket(fileno=fds[0]))

    def _on_visitor(self, arguments: dict[str, Any], fds: list[int]) -> None:
        self._ports.serve_authorized(socket.socket(fileno=fds[0]), arguments["sandbox"], arguments["port"])

    def _on_stranger(self, _: object, fds: list[int]) -> None:
        self._ports.serve_forwarded(socket.socket(fileno=fds[0]))

    def _on_passage(self, arguments: dict[str, Any], fds: list[int]) -> None:
        if (wanted := self._owner_connections.get(arguments["number"])) and not wanted.done():
            wanted.set_result(socket.socket(fileno=fds[0]) if fds else None)
        else:
            close_all(fds)

    async def _connect_to_owner(self, key: str) -> socket.socket | None:
        number = next(self._numbers)
        wanted = self._owner_connections[number] = asyncio.Future[socket.socket | None]()
        self._report(key, "passage", number)
        try:
            return await with_timeout(deadlines.PICK_UP_S, wanted)
        finally:
            del self._owner_connections[number]

    def _on_attach(self, arguments: dict[str, Any], fds: list[int]) -> None:
        named, report = (
            dict(zip(arguments["fds"], fds, strict=True)),
            partial(self._report, arguments["sandbox"]),
        )
        self._on_detach(arguments, [])
        enforcer = PolicyEnforcer(
            _policy(arguments), self._resolver, lambda: report("denied"), DecisionReporter(report).note
        )
        session = self._sessions[arguments["sandbox"]] = SandboxSession(Outbound(enforcer), report)
        self._on_policy(arguments, [])
        if "knocks" in named:
            os.close(named["knocks"])
        if "connections" in named:
            session.watch_tap(
                socket.socket(fileno=named["connections"]), socket.socket(fileno=named["questions"])
            )

    def _on_tunnel(self, arguments: dict[str, Any], fds: list[int]) -> None:
        self._sessions[arguments["sandbox"]].set_tunnel(Channel(fds[0], fds[1], arguments["outlives"]))
        self._new_tunnel.set()
        self._new_tunnel = asyncio.Event()

    def _on_withdraw_tunnel(self, arguments: dict[str, Any], _: list[int]) -> None:
        self._sessions[arguments["sandbox"]].close_tunnel()

    def _on_policy(self, arguments: dict[str, Any], _: list[int]) -> set[asyncio.Task[Any]]:
        """The reply to this and the next waits for the connections that they end."""
        if not (session := self._sessions.get(arguments["sandbox"])):
            return set()
        session.set_limits(arguments["max_connections"], arguments["bytes_per_s"])
        session.outbound.set_secrets(
            [self._secrets[name] for name in arguments["secrets"]], self._interception
        )
        ending = session.enforcer.replace_policy(_policy(arguments), self._resolver)
        self._ending.update(ending)
        return ending

    def _on_urls(self, arguments: dict[str, Any], _: list[int]) -> set[asyncio.Task[Any]]:
        if not arguments["urls"]:
            self._inbound_reported_at.pop(arguments["sandbox"], None)
        return self._ports.publish(arguments["sandbox"], arguments["urls"])

    def _on_denials(self, arguments: dict[str, Any], _: list[int]) -> dict[str, str]:
        session = self._sessions.get(arguments["sandbox"])
        return (
            {destination: str(reason) for destination, reason in session.enforcer.take_denials().items()}
            if session
            else {}
        )

    def _on_detach(self, arguments: dict[str, Any], _: list[int]) -> None:
        self._inbound_reported_at.pop(arguments["sandbox"], None)
        if session := self._sessions.pop(arguments["sandbox"], None):
            session.close()

    def _report(self, sandbox_id: str, event: str, *details: object) -> None:
        self._control.send([event, sandbox_id, *details])

    @asynccontextmanager
    async def _connect_inbound(self, sandbox_id: str, port: int) -> AsyncIterator[Stream]:
        """The news of a visit makes the daemon wake the sandbox, or resume it, and bring its tunnel."""

        def report_use() -> None:
            if time.monotonic() - self._inbound_reported_at.get(sandbox_id, 0) > _REPORT_INBOUND_S:
                self._inbound_reported_at[sandbox_id] = time.monotonic()
                self._report(sandbox_id, "visited")

        give_up = time.monotonic() + deadlines.RUNTIME_CALL_S
        report_use()
        while not ((session := self._sessions.get(sandbox_id)) and session.has_tunnel):
            if time.monotonic() > give_up:
                raise Unreachable("The sandbox did not answer")
            self._report(sandbox_id, "visited")
            with suppress(TimeoutError):
                await with_timeout(_REPORT_INBOUND_S, self._new_tunnel.wait())
        async with session.connect_inbound(port, report_use) as stream:
            yield stream


def _log_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """`ssl` reports a server name that is not ASCII this way, with which a guest could fill the log."""
    if failure.exc_type is not UnicodeDecodeError:
        sys.__unraisablehook__(failure)


async def _run() -> None:
    Gateway(socket.socket(fileno=0))
    await asyncio.Event().wait()


def main() -> None:
    start_logging(prefix="gateway: ")
    sys.unraisablehook = _log_unraisable
    libc.keep_freed_memory()
    uvloop.run(_run())
