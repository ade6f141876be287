"""Enforces one sandbox's network policy. Every connection that leaves the gateway is dialled here."""

import asyncio
import errno
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from vmpool import deadlines
from vmpool.gateway.resolver import Resolver
from vmpool.gateway.routes import is_host_address
from vmpool.gateway.streams import SocketStream, with_timeout, writable
from vmpool.policy.decision import Policy, Reason
from vmpool.policy.hosts import Address, Host, authority

_MAX_DENIALS = 20
_CONNECT_S = 10 * deadlines.SCALE
_MAX_ATTEMPTS = 4


class Denied(OSError):
    """The sandbox's policy forbids a destination."""

    def __init__(self, destination: str, reason: Reason) -> None:
        super().__init__(f"The sandbox's network policy stopped {destination}: {reason}")


class Unreachable(OSError):
    """A destination is allowed, but no connection to it could be made."""


@dataclass(eq=False)
class Egress:
    """An egress is an open outgoing connection, with all that was checked to allow it."""

    task: asyncio.Task[Any]
    host: Host
    port: int
    address: Address
    server_name: Host | None = None


class PolicyEnforcer:
    """An enforcer resolves and dials what a sandbox's policy allows, and records what it denies."""

    def __init__(
        self,
        policy: Policy,
        resolver: Resolver,
        on_denial: Callable[[], None],
        on_decision: Callable[[str, str | None], None],
    ) -> None:
        """`on_denial` comes for the first denial after each `take_denials`, before the guest learns of it."""
        self._policy = policy
        self._resolver = resolver
        self._on_denial = on_denial
        self._on_decision = on_decision
        self._denials: dict[str, Reason] = {}
        self._more_denials = 0
        self._open: set[Egress] = set()

    def deny(self, destination: str, reason: Reason, asked_for: str | None = None) -> Denied:
        """Records a denial, and returns the error to raise.

        The sandbox's caller is shown `destination`. The audit log gets `asked_for`, where that is more exact.
        """
        self._on_decision(asked_for or destination, str(reason))
        if not self._denials:
            self._on_denial()
        if len(self._denials) < _MAX_DENIALS:
            self._denials.setdefault(destination, reason)
        elif destination not in self._denials:
            self._more_denials += 1
        return Denied(destination, reason)

    def take_denials(self) -> tuple[dict[str, Reason], int]:
        """Returns the destinations that were denied since the last call, and a count of any further ones."""
        taken = self._denials, self._more_denials
        self._denials, self._more_denials = {}, 0
        return taken

    def replace_policy(self, policy: Policy, resolver: Resolver) -> set[asyncio.Task[Any]]:
        """Puts a new policy in force. Returns the cancelled tasks of the open connections that it forbids."""
        self._policy, self._resolver = policy, resolver
        stopped = set()
        for egress in self._open:
            try:
                self._check(egress.host, egress.port)
                self._filter_addresses(egress.host, egress.port, [egress.address])
                self.check_server_name(egress)
            except Denied:
                egress.task.cancel()
                stopped.add(egress.task)
        return stopped

    async def resolve(self, host: Host, port: int | None) -> list[Address]:
        """Returns the addresses of a host that may be dialled, or raises Denied.

        With no port, it returns those that may be dialled on some port.
        """
        self._check(host, port)
        if not isinstance(host, str):
            return self._filter_addresses(host, port, [host])
        addresses = await self._resolver.addresses_of(host)
        self._check(host, port)
        return self._filter_addresses(host, port, addresses)

    def check_server_name(self, egress: Egress) -> None:
        """Raises Denied if the policy forbids the name in the connection's TLS hello or Host header.

        One address often serves many names, and the client chooses among them.
        """
        if (name := egress.server_name) and name != egress.host:
            if isinstance(egress.host, str):
                self._check(name, egress.port)
            elif self._policy.denies(name, egress.port):
                raise self.deny(str(name), Reason.DENIED)

    @asynccontextmanager
    async def connect(self, host: Host, port: int) -> AsyncIterator[tuple[SocketStream, Egress]]:
        """Connects to a destination, if the policy allows it.

        The task that enters this is cancelled if a new policy forbids the connection.
        """
        problem = "there is no such name"
        for address in (await self.resolve(host, port))[:_MAX_ATTEMPTS]:
            with self._track(host, port, address) as egress:
                try:
                    connection = await with_timeout(_CONNECT_S, _dial(address, port))
                except OSError as error:
                    problem = error.strerror or "no answer"
                    continue
                with SocketStream(connection) as stream:
                    yield stream, egress
                return
        raise Unreachable(f"Cannot reach {authority(host, port)}: {problem}")

    @contextmanager
    def _track(self, host: Host, port: int, address: Address) -> Iterator[Egress]:
        # The policy may have changed during an earlier attempt.
        self._check(host, port)
        self._filter_addresses(host, port, [address])
        self._on_decision(authority(host, port), None)
        task = asyncio.current_task()
        assert task
        egress = Egress(task, host, port, address)
        self._open.add(egress)
        try:
            yield egress
        finally:
            self._open.remove(egress)

    def _check(self, host: Host, port: int | None) -> None:
        if reason := self._policy.refuses(host, port):
            # The port is shown only where another port would have been allowed.
            shown = _destination(host, None if self._policy.refuses(host, None) else port)
            raise self.deny(shown, reason, _destination(host, port))

    def _filter_addresses(self, host: Host, port: int | None, addresses: list[Address]) -> list[Address]:
        def refusals(port: int | None) -> list[Reason | None]:
            return [self._policy.refuses_address(host, a, port, is_host_address(a)) for a in addresses]

        reasons = refusals(port)
        if reasons and all(reasons):
            shown = _destination(host, None if all(refusals(None)) else port)
            raise self.deny(shown, Reason(str(reasons[0])), _destination(host, port))
        return [address for address, reason in zip(addresses, reasons, strict=True) if not reason]


def _destination(host: Host, port: int | None) -> str:
    """Formats a destination, with its port if one is given."""
    return authority(host, port) if port else str(host)


async def _dial(address: Address, port: int) -> socket.socket:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    connection = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        if (error := connection.connect_ex((str(address), port))) == errno.EINPROGRESS:
            await writable(connection)
            error = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if error:
            raise OSError(error, os.strerror(error))
    except BaseException:
        connection.close()
        raise
    return connection
