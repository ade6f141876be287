"""Runs the gateway's process, which gives up root and then follows orders until the daemon is gone."""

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
from typing import Any, assert_never
from weakref import WeakSet

import dns.asyncbackend
import dns.rdata
import uvloop

from guest_agent import libc
from vmpool import deadlines
from vmpool.agent.connection import Channel
from vmpool.gateway import authority, messages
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
from vmpool.sidecar.control import close_all
from vmpool.sidecar.link import DaemonLink
from vmpool.sidecar.privileges import GATEWAY_UID, drop_privileges

_REPORT_INBOUND_S = 0.5


_Ending = set[asyncio.Task[Any]]


def _parse_policy(policy: messages.SandboxPolicy) -> Policy:
    pool = Rules.parse(policy["pool_allow"], policy["pool_deny"])
    own = Rules.parse(policy["allow"], policy["deny"])
    return Policy(pool, own)


class Gateway:
    """The gateway follows the daemon's orders, and holds a session for each sandbox that is attached."""

    def __init__(self, end: socket.socket) -> None:
        self._daemon = DaemonLink[messages.Order, messages.Report](end, messages.Order, self._on_order)
        self._is_configured = False
        self._sessions: dict[str, SandboxSession] = {}
        self._new_tunnel = asyncio.Event()
        self._inbound_reported_at: dict[str, float] = {}
        self._tasks = Tasks()
        self._owner_connections: dict[int, asyncio.Future[socket.socket | None]] = {}
        self._numbers = itertools.count()
        self._ending: WeakSet[asyncio.Task[Any]] = WeakSet()

    def _on_order(self, order: messages.Order, fds: list[int], number: int) -> None:
        try:
            outcome = self._dispatch(order, fds)
        except Exception:
            # Half an order may leave a sandbox with the wrong policy. The next gateway starts clean.
            logging.exception("The order `%s` failed", type(order).__name__)
            os._exit(1)
        if number:
            self._tasks.start(self._reply(number, outcome))

    async def _reply(self, number: int, outcome: messages.Denials | _Ending | None) -> None:
        if isinstance(outcome, messages.Denials):
            self._daemon.reply(number, outcome)
            return
        if outcome:
            await asyncio.wait(outcome)
        self._daemon.reply(number)

    def _dispatch(self, order: messages.Order, fds: list[int]) -> messages.Denials | _Ending | None:
        """Follows an order. Returns its reply, or the cancelled tasks that the reply must wait for."""
        match order:
            case messages.Configure():
                self._configure(order)
            case messages.Sync():
                return {task for task in self._ending if not task.done()}
            case messages.Attach(sandbox_id, policy, fd_names):
                self._attach(sandbox_id, policy, dict(zip(fd_names, fds, strict=True)))
            case messages.Detach(sandbox_id):
                self._detach(sandbox_id)
            case messages.SetPolicy(sandbox_id, policy):
                return self._set_policy(sandbox_id, policy)
            case messages.SetTunnel(sandbox_id, outlives_connections):
                self._set_tunnel(sandbox_id, Channel(fds[0], fds[1], outlives_connections))
            case messages.ServeProxy(sandbox_id):
                self._sessions[sandbox_id].watch_proxy(socket.socket(fileno=fds[0]))
            case messages.CloseTunnel(sandbox_id):
                self._sessions[sandbox_id].close_tunnel()
            case messages.TakeDenials(sandbox_id):
                return self._take_denials(sandbox_id)
            case messages.SetUrls(sandbox_id, ports):
                return self._set_urls(sandbox_id, ports)
            case messages.Listen():
                self._ports.listen(socket.socket(fileno=fds[0]))
            case messages.ServeAuthorized(sandbox_id, port):
                self._ports.serve_authorized(socket.socket(fileno=fds[0]), sandbox_id, port)
            case messages.ServeForwarded():
                self._ports.serve_forwarded(socket.socket(fileno=fds[0]))
            case messages.OwnerConnection(number):
                self._take_owner_connection(number, fds)
            case _:
                assert_never(order)
        return None

    def _configure(self, settings: messages.Configure) -> None:
        self._resolver = Resolver(settings.resolvers, settings.addresses)
        self._secrets = {name: Secret.parse(fields) for name, fields in settings.secrets.items()}
        self._interception = None
        if settings.authority_pem:
            self._interception = Interception(settings.authority_pem, settings.trusted_pem)
        if self._is_configured:
            return
        self._is_configured = True
        connect_to_owner = self._connect_to_owner if settings.in_cluster else None
        self._ports = Ports(settings.ports_url, self._connect_inbound, connect_to_owner)
        # A reload may bring the first secret, when what signing needs can no longer be loaded.
        authority.Authority(authority.create()).context_for("localhost")
        dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
        dns.asyncbackend.set_default_backend("asyncio")
        drop_privileges(GATEWAY_UID)

    def _attach(self, sandbox_id: str, policy: messages.SandboxPolicy, fds: dict[str, int]) -> None:
        self._detach(sandbox_id)
        report = self._daemon.report
        enforcer = PolicyEnforcer(
            _parse_policy(policy),
            self._resolver,
            on_denial=lambda: report(messages.HasDenials(sandbox_id)),
            on_decision=DecisionReporter(sandbox_id, report).note,
        )
        session = SandboxSession(Outbound(enforcer), lambda: report(messages.TunnelDropped(sandbox_id)))
        self._sessions[sandbox_id] = session
        self._set_policy(sandbox_id, policy)
        if "tunnel" in fds:
            os.close(fds["tunnel"])
        if "connections" in fds:
            session.watch_tap(socket.socket(fileno=fds["connections"]), socket.socket(fileno=fds["dns"]))

    def _detach(self, sandbox_id: str) -> None:
        self._inbound_reported_at.pop(sandbox_id, None)
        if session := self._sessions.pop(sandbox_id, None):
            session.close()

    def _set_policy(self, sandbox_id: str, policy: messages.SandboxPolicy) -> _Ending:
        if not (session := self._sessions.get(sandbox_id)):
            return set()
        session.set_limits(policy["max_connections"], policy["bytes_per_s"])
        session.outbound.set_secrets([self._secrets[name] for name in policy["secrets"]], self._interception)
        ending = session.enforcer.replace_policy(_parse_policy(policy), self._resolver)
        self._ending.update(ending)
        return ending

    def _set_tunnel(self, sandbox_id: str, channel: Channel) -> None:
        self._sessions[sandbox_id].set_tunnel(channel)
        self._new_tunnel.set()
        self._new_tunnel = asyncio.Event()

    def _take_denials(self, sandbox_id: str) -> messages.Denials:
        session = self._sessions.get(sandbox_id)
        denials, more = session.enforcer.take_denials() if session else ({}, 0)
        return messages.Denials({destination: str(reason) for destination, reason in denials.items()}, more)

    def _set_urls(self, sandbox_id: str, ports: dict[str, int]) -> _Ending:
        if not ports:
            self._inbound_reported_at.pop(sandbox_id, None)
        return self._ports.publish(sandbox_id, ports)

    async def _connect_to_owner(self, url_key: str) -> socket.socket | None:
        number = next(self._numbers)
        wanted = self._owner_connections[number] = asyncio.Future[socket.socket | None]()
        self._daemon.report(messages.FindOwner(url_key, number))
        try:
            return await with_timeout(deadlines.PICK_UP_S, wanted)
        finally:
            del self._owner_connections[number]

    def _take_owner_connection(self, number: int, fds: list[int]) -> None:
        if (wanted := self._owner_connections.get(number)) and not wanted.done():
            wanted.set_result(socket.socket(fileno=fds[0]) if fds else None)
        else:
            close_all(fds)

    @asynccontextmanager
    async def _connect_inbound(self, sandbox_id: str, port: int) -> AsyncIterator[Stream]:
        """Connects to a port in a sandbox, once the daemon has woken or resumed it and brought its tunnel."""

        def report_use() -> None:
            if time.monotonic() - self._inbound_reported_at.get(sandbox_id, 0) > _REPORT_INBOUND_S:
                self._inbound_reported_at[sandbox_id] = time.monotonic()
                self._daemon.report(messages.InboundTraffic(sandbox_id))

        give_up = time.monotonic() + deadlines.RUNTIME_CALL_S
        report_use()
        while not ((session := self._sessions.get(sandbox_id)) and session.has_tunnel):
            if time.monotonic() > give_up:
                raise Unreachable("The sandbox did not answer")
            self._daemon.report(messages.InboundTraffic(sandbox_id))
            with suppress(TimeoutError):
                await with_timeout(_REPORT_INBOUND_S, self._new_tunnel.wait())
        async with session.connect_inbound(port, report_use) as stream:
            yield stream


def _log_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """Logs an unraisable exception, unless a guest caused it.

    `ssl` reports a server name that is not ASCII this way, with which a guest could fill the log.
    """
    if failure.exc_type is not UnicodeDecodeError:
        sys.__unraisablehook__(failure)


async def _run() -> None:
    Gateway(socket.socket(fileno=0))
    await asyncio.Event().wait()


def main() -> None:
    """Runs the gateway, whose standard input is its channel to the daemon."""
    start_logging(prefix="gateway: ")
    sys.unraisablehook = _log_unraisable
    libc.keep_freed_memory()
    uvloop.run(_run())
