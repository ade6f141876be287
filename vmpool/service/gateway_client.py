"""Connects sandboxes to the gateway, and keeps it told of their policies and URLs.

A claim only starts to watch the sandbox's exits. The gateway first hears of a sandbox when that sends
something or has a visitor, so a policy adds no message to a claim.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from vmpool.config import Config
from vmpool.errors import HostError, going_away
from vmpool.gateway import messages
from vmpool.gateway.settings import gateway_settings
from vmpool.gateway.supervisor import GatewaySupervisor
from vmpool.host.tasks import Tasks, in_thread
from vmpool.saved.lease import Lease
from vmpool.service.policies import Policies
from vmpool.service.lifecycle.sandbox import Sandbox
from vmpool.sidecar.control import close_all
from vmpool.text import printable

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.05, 2.0
_RESTART_PAUSE_S = 1
_MAX_DENIALS = 20


class _Attachment:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.attached = False
        self.tunnel_dropped = asyncio.Event()
        self.has_denials = False
        self.visitors: set[socket.socket] = set()
        self.task: asyncio.Task[None] | None = None

    def turn_visitors_out(self) -> None:
        for connection in self.visitors:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class Network:
    def __init__(self, config: Config, state_dir: Path) -> None:
        self.policies = Policies(config)
        self._state_dir = state_dir
        self._attachments: dict[str, _Attachment] = {}
        self._urls: dict[str, dict[str, int]] = {}
        self._tasks = Tasks()
        self._closed = False
        self.on_visit: Callable[[str], None] = lambda _: None
        self.on_foreign_key: Callable[[str, Callable[[Sequence[int]], None]], None] = lambda *_: None
        """Gets a URL's key, and a function that takes the way to its node as one descriptor, or as none."""
        self.on_decision: Callable[[Sandbox, str, str | None, int], None] = lambda *_: None
        self.gateway = GatewaySupervisor(self._on_gateway_start, self._on_event, self._on_gateway_exit)

    async def prepare(self, config: Config) -> Callable[[], None]:
        """Reads what the configuration names. The function then puts it in force."""
        settings, policies = (
            await in_thread(lambda: gateway_settings(config, self._state_dir)),
            Policies(config),
        )

        def commit() -> None:
            self.policies, self.gateway.settings = policies, settings
            if self.gateway.pid:
                self.gateway.tell(settings)
                for attachment in self._attachments.values():
                    if attachment.attached:
                        self.gateway.tell(self._terms(attachment.sandbox))
            elif any(pool.allow for pool in config.pools.values()) or config.ports.listen:
                # If it cannot start now, the first traffic tries again.
                with suppress(HostError):
                    self.gateway.start()

        return commit

    async def settle(self) -> None:
        """Returns once the gateway has followed every order so far."""
        if self.gateway.pid:
            with suppress(HostError):
                await self.gateway.ask(messages.Sync())

    async def close(self) -> None:
        self._closed = True
        self._tasks.cancel()
        await self._tasks.wait()
        await self.gateway.close()

    def watch(self, sandbox: Sandbox) -> None:
        sandbox.guest.exits.watch(lambda: self.attach(sandbox))

    async def resume(self, sandbox: Sandbox) -> None:
        """For an adopted sandbox. Attaching also resets the connections that an earlier gateway carried."""
        if sandbox.lease.urls or self.policies.allowed(sandbox.lease):
            self.attach(sandbox)
        else:
            await sandbox.guest.open_egress()
            self.watch(sandbox)

    def attach(self, sandbox: Sandbox) -> None:
        if sandbox.lease.id not in self._attachments and not (self._closed or sandbox.guest.ended):
            attachment = self._attachments[sandbox.lease.id] = _Attachment(sandbox)
            attachment.task = self._tasks.start(self._keep_attached(attachment))

    @contextmanager
    def visiting(self, sandbox: Sandbox, port: int) -> Iterator[socket.socket]:
        sandbox.note_visit()
        self.attach(sandbox)
        if not (attachment := self._attachments.get(sandbox.lease.id)):
            raise going_away("stopping")
        ours, theirs = socket.socketpair()
        with ours:
            self.gateway.tell(messages.ServeAuthorized(sandbox.lease.id, port), [theirs.detach()])
            attachment.visitors.add(ours)
            try:
                yield ours
            finally:
                attachment.visitors.discard(ours)

    def admit_stranger(self, key: str) -> socket.socket | None:
        """For a visitor of another node. Gives a connection like one to the listener, if the URL is here."""
        if not any(key in urls for urls in self._urls.values()):
            return None
        ours, theirs = socket.socketpair()
        self.gateway.tell(messages.ServeForwarded(), [theirs.detach()])
        return ours

    def forget(self, sandbox: Sandbox) -> None:
        if attachment := self._attachments.pop(sandbox.lease.id, None):
            attachment.turn_visitors_out()
            assert attachment.task
            attachment.task.cancel()
            if attachment.attached:
                self.gateway.tell(messages.Detach(sandbox.lease.id))

    async def enforce(self, lease: Lease) -> None:
        """Returns once nothing is open that the lease does not allow."""
        if (attachment := self._attachments.get(lease.id)) and lease.cut:
            attachment.turn_visitors_out()
        # Otherwise nothing is open, and the lease is read when the sandbox is attached.
        if attachment and attachment.attached:
            with suppress(HostError):
                await self.gateway.ask(self._terms(attachment.sandbox))

    def set_urls(self, sandbox_id: str, urls: dict[str, int]) -> None:
        """They stay while the sandbox is paused."""
        self._urls.pop(sandbox_id, None)
        if urls:
            self._urls[sandbox_id] = urls
        if self.gateway.pid:
            self.gateway.tell(messages.SetUrls(sandbox_id, urls))
        elif urls:
            self.gateway.start()

    async def publish(self, lease: Lease) -> None:
        """Returns once the lease's URLs work, and its revoked ones have no visitor."""
        if lease.urls:
            self._urls[lease.id] = lease.urls
        elif not self._urls.pop(lease.id, None):
            return
        await self.gateway.ask(messages.SetUrls(lease.id, lease.urls))

    async def take_denials(self, sandbox: Sandbox) -> dict[str, str]:
        """The destinations that were stopped since the last time, each with the reason."""
        if not (attachment := self._attachments.get(sandbox.lease.id)):
            return {}
        # The gateway reports a denial before the guest learns of it, so the report is here by now.
        self.gateway.poll()
        if not attachment.has_denials:
            return {}
        attachment.has_denials = False
        denials = None
        with suppress(HostError):
            denials = await self.gateway.ask(messages.TakeDenials(sandbox.lease.id))
        found = list(denials.reasons.items())[:_MAX_DENIALS] if isinstance(denials, messages.Denials) else []
        return {printable(place, 300): printable(reason, 80) for place, reason in found}

    def _terms(self, sandbox: Sandbox) -> messages.SetPolicy:
        lease = sandbox.lease
        return messages.SetPolicy(lease.id, self.policies.terms(lease))

    async def _keep_attached(self, attachment: _Attachment) -> None:
        sandbox, pause_s = attachment.sandbox, _FIRST_PAUSE_S
        while True:
            began = time.monotonic()
            try:
                await self._hand_over(attachment)
                await attachment.tunnel_dropped.wait()
            except (OSError, HostError) as error:
                log.log(
                    logging.WARNING if pause_s == _MAX_PAUSE_S else logging.DEBUG,
                    "Cannot connect sandbox %s to the gateway: %r",
                    sandbox.lease.id,
                    error,
                )
            # A guest can break its tunnel at will, and must not keep the daemon busy that way.
            if attachment.tunnel_dropped.is_set() and time.monotonic() - began > 1:
                pause_s = _FIRST_PAUSE_S
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)

    async def _hand_over(self, attachment: _Attachment) -> None:
        sandbox, guest = attachment.sandbox, attachment.sandbox.guest
        if not attachment.attached:
            await guest.open_egress()
            fds = guest.exits.take()
            order = messages.Attach(sandbox.lease.id, self.policies.terms(sandbox.lease), list(fds))
            self.gateway.tell(order, list(fds.values()))
            attachment.attached = True
        tunnel = await guest.dial_tunnel()
        ends = [tunnel.read_fd, tunnel.write_fd]
        if not attachment.attached:
            close_all(ends)
            return
        self.gateway.tell(messages.SetTunnel(sandbox.lease.id, tunnel.outlives_connections), ends)
        attachment.tunnel_dropped.clear()
        if not tunnel.outlives_connections:
            guest.on_standstill = lambda: self._withdraw_tunnel(attachment)

    def _withdraw_tunnel(self, attachment: _Attachment) -> None:
        """The gateway would notice its end only by failing a visitor. Now visitors wait for the next."""
        if attachment.attached:
            self.gateway.tell(messages.CloseTunnel(attachment.sandbox.lease.id))
        attachment.tunnel_dropped.set()

    def _on_event(self, report: messages.Report) -> None:
        match report:
            case messages.Decision() if attachment := self._attachments.get(report.sandbox_id):
                self.on_decision(attachment.sandbox, report.destination, report.reason, report.skipped)
            case messages.FindOwner(url_key, number):
                self.on_foreign_key(url_key, partial(self._open_passage, self.gateway.pid, number))
            case messages.InboundTraffic(sandbox_id):
                if sandbox_id in self._urls:
                    self.on_visit(sandbox_id)
                elif (attachment := self._attachments.get(sandbox_id)) and attachment.visitors:
                    attachment.sandbox.note_visit()
            case messages.HasDenials(sandbox_id) if attachment := self._attachments.get(sandbox_id):
                attachment.has_denials = True
            case messages.TunnelDropped(sandbox_id) if attachment := self._attachments.get(sandbox_id):
                attachment.tunnel_dropped.set()

    def _open_passage(self, asker: int | None, number: int, fds: Sequence[int]) -> None:
        if asker and self.gateway.pid == asker:
            self.gateway.tell(messages.OwnerConnection(number), fds)
        else:
            close_all(fds)

    def _on_gateway_start(self) -> None:
        for sandbox_id, urls in self._urls.items():
            self.gateway.tell(messages.SetUrls(sandbox_id, urls))

    def _on_gateway_exit(self) -> None:
        if not self._closed:
            log.warning("The gateway stopped or did not answer. Sandboxes have no network until it is back")
        for attachment in self._attachments.values():
            attachment.attached = attachment.has_denials = False
            attachment.tunnel_dropped.set()
        if self.gateway.is_listening and not self._closed:
            self._tasks.start(self._restart_for_visitors())

    async def _restart_for_visitors(self) -> None:
        await asyncio.sleep(_RESTART_PAUSE_S)
        self.gateway.start()
