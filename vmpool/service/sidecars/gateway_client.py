"""Connects sandboxes to the gateway, and keeps it told of their policies and URLs.

A claim only starts to watch the guest's egress descriptors. The gateway first hears of a sandbox when that
sends something or has a visitor, so a policy adds no message to a claim.
"""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from vmpool import deadlines
from vmpool.config import Config
from vmpool.errors import HostError, going_away
from vmpool.gateway import messages
from vmpool.gateway.settings import gateway_settings
from vmpool.gateway.supervisor import GatewaySupervisor
from vmpool.host.tasks import Tasks, in_thread, until, wait_at_most
from vmpool.saved.lease import Lease
from vmpool.service.peers import Peers
from vmpool.service.sandboxes.sandbox import Ended, Running, Sandbox
from vmpool.service.sidecars.monitor_client import MonitorClient
from vmpool.service.sidecars.policies import Policies
from vmpool.service.state import LocalState
from vmpool.sidecar.control import close_all
from vmpool.text import printable

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.05, 2.0
_RESTART_PAUSE_S = 1
_MAX_DENIALS = 20


class _Attachment:
    """Holds what the daemon knows of one guest's connection to the gateway."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.guest = sandbox.guest
        self.attached = False
        self.tunnel_dropped = asyncio.Event()
        self.has_denials = False
        self.visitors: set[socket.socket] = set()
        self.task: asyncio.Task[None] | None = None

    def disconnect_visitors(self) -> None:
        for connection in self.visitors:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class GatewayClient:
    """Is the daemon's end of the gateway. It calls `on_visit` with a sandbox's id when a URL is used."""

    def __init__(
        self, local: LocalState, monitor: MonitorClient, peers: Peers, on_visit: Callable[[str], None]
    ) -> None:
        self.policies = Policies(local.config.now)
        self.process = GatewaySupervisor(self._on_gateway_start, self._on_report, self._on_gateway_exit)
        self._state_dir = local.state_dir
        self._monitor = monitor
        self._peers = peers
        self._on_visit = on_visit
        self._attachments: dict[str, _Attachment] = {}
        self._urls: dict[str, dict[str, int]] = {}
        self._tasks = Tasks()
        self._closed = False

    async def prepare(self, config: Config) -> Callable[[], None]:
        """Reads the files that a configuration names, and returns the function that puts it in force."""
        settings = await in_thread(lambda: gateway_settings(config, self._state_dir))
        policies = Policies(config)

        def commit() -> None:
            self.policies, self.process.settings = policies, settings
            if self.process.pid:
                self.process.tell(settings)
                for attachment in self._attachments.values():
                    if attachment.attached:
                        self.process.tell(self._policy_of(attachment.sandbox))
            elif any(pool.allow for pool in config.pools.values()) or config.ports.listen:
                # If it cannot start now, the first traffic tries again.
                with suppress(HostError):
                    self.process.start()

        return commit

    def trusted_pem(self) -> str:
        """Returns what a client of `serve_proxy` must trust: `network.ca_file`, and the gateway itself."""
        settings = self.process.settings
        assert isinstance(settings, messages.Configure)
        own = ""
        if settings.authority_pem:
            from vmpool.gateway.authority import certificate_of

            own = certificate_of(settings.authority_pem)
        return f"{settings.trusted_pem or ''}\n{own}"

    async def sync(self) -> None:
        """Returns once the gateway has followed every order so far."""
        if self.process.pid:
            with suppress(HostError):
                await self.process.ask(messages.Sync())

    async def close(self) -> None:
        """Stops the gateway for good."""
        self._closed = True
        self._tasks.cancel()
        await self._tasks.wait()
        await self.process.close()

    def watch(self, sandbox: Sandbox) -> None:
        """Attaches a running sandbox when it first sends something."""
        sandbox.guest.egress.watch(lambda: self.attach(sandbox))

    async def reconnect(self, sandbox: Sandbox) -> None:
        """Connects an adopted sandbox.

        Attaching also resets the connections that an earlier gateway carried.
        """
        if sandbox.lease.urls or self.policies.allowed(sandbox.lease):
            self.attach(sandbox)
        else:
            await sandbox.guest.open_egress()
            self.watch(sandbox)

    def attach(self, sandbox: Sandbox) -> None:
        """Hands a running sandbox's descriptors and policy to the gateway, unless it has them."""
        if isinstance(sandbox.state, Running) and sandbox.id not in self._attachments and not self._closed:
            attachment = self._attachments[sandbox.id] = _Attachment(sandbox)
            attachment.task = self._tasks.start(self._keep_attached(attachment))

    @contextmanager
    def visiting(self, sandbox: Sandbox, port: int) -> Iterator[socket.socket]:
        """Gives a connection on which the gateway passes one request on to a port."""
        sandbox.note_visit()
        self.attach(sandbox)
        if not (attachment := self._attachments.get(sandbox.id)):
            raise going_away("stopping")
        ours, theirs = socket.socketpair()
        with ours:
            self.process.tell(messages.ServeAuthorized(sandbox.id, port), [theirs.detach()])
            attachment.visitors.add(ours)
            try:
                yield ours
            finally:
                attachment.visitors.discard(ours)

    async def serve_proxy(self, sandbox: Sandbox, listener: socket.socket) -> None:
        """Has the gateway serve a listener as a proxy with a sandbox's network, until that sandbox ends."""
        self.attach(sandbox)
        attachment = self._attachments.get(sandbox.id)
        if attachment:
            await wait_at_most(deadlines.RUNTIME_CALL_S, until(lambda: attachment.attached))
        if not (attachment and attachment.attached and sandbox.id in self._attachments):
            raise HostError("The gateway did not start. See the daemon's log.")
        self.process.tell(messages.ServeProxy(sandbox.id), [os.dup(listener.fileno())])

    def accept_forwarded(self, key: str) -> socket.socket | None:
        """Returns a connection like one to the listener, for another node's visitor, if the URL is here."""
        if not any(key in urls for urls in self._urls.values()):
            return None
        ours, theirs = socket.socketpair()
        self.process.tell(messages.ServeForwarded(), [theirs.detach()])
        return ours

    def forget(self, sandbox: Sandbox) -> None:
        """Ends a sandbox's connections, when it stops running."""
        if attachment := self._attachments.pop(sandbox.id, None):
            attachment.disconnect_visitors()
            assert attachment.task
            attachment.task.cancel()
            if attachment.attached:
                self.process.tell(messages.Detach(sandbox.id))

    async def follow(self, sandbox: Sandbox, before: Lease) -> None:
        """Applies a changed lease. It returns once nothing forbidden is open, and the URLs work."""
        lease, attachment = sandbox.lease, self._attachments.get(sandbox.id)
        if attachment and lease.cut:
            attachment.disconnect_visitors()
        # An unattached sandbox has nothing open, and its lease is read when it is attached.
        rules_changed = (lease.allow, lease.deny, lease.cut) != (before.allow, before.deny, before.cut)
        if rules_changed and attachment and attachment.attached:
            with suppress(HostError):
                await self.process.ask(self._policy_of(sandbox))
        if lease.urls or before.urls:
            # The sandbox may have ended, or been cut off, during that wait.
            urls = {} if isinstance(sandbox.state, Ended) else sandbox.lease.urls
            # A gateway that fails takes its visitors with it, so only a new URL needs its answer.
            with nullcontext() if lease.urls else suppress(HostError):
                await self.process.ask(self._note_urls(sandbox.id, urls))

    def sandboxes_with_urls(self) -> list[str]:
        """Returns the ids of the sandboxes whose URLs the gateway serves."""
        return list(self._urls)

    def set_urls(self, sandbox_id: str, urls: dict[str, int]) -> None:
        """Replaces a sandbox's URLs. They stay while it is paused."""
        order = self._note_urls(sandbox_id, urls)
        if self.process.pid:
            self.process.tell(order)
        elif urls:
            self.process.start()

    async def take_denials(self, sandbox: Sandbox) -> dict[str, str]:
        """Returns the destinations that were stopped since the last time, each with the reason."""
        if not (attachment := self._attachments.get(sandbox.id)):
            return {}
        # The gateway reports a denial before the guest learns of it, so the report is here by now.
        self.process.poll()
        if not attachment.has_denials:
            return {}
        attachment.has_denials = False
        denials = None
        with suppress(HostError):
            denials = await self.process.ask(messages.TakeDenials(sandbox.id))
        found = list(denials.reasons.items())[:_MAX_DENIALS] if isinstance(denials, messages.Denials) else []
        if isinstance(denials, messages.Denials) and denials.more > 0:
            sandbox.add_note(f"{denials.more} more attempts were stopped, and are not in `denied`.")
        return {printable(destination, 300): printable(reason, 80) for destination, reason in found}

    def _note_urls(self, sandbox_id: str, urls: dict[str, int]) -> messages.SetUrls:
        self._urls.pop(sandbox_id, None)
        if urls:
            self._urls[sandbox_id] = urls
        return messages.SetUrls(sandbox_id, urls)

    def _policy_of(self, sandbox: Sandbox) -> messages.SetPolicy:
        return messages.SetPolicy(sandbox.id, self.policies.for_gateway(sandbox.lease))

    async def _keep_attached(self, attachment: _Attachment) -> None:
        sandbox, pause_s = attachment.sandbox, _FIRST_PAUSE_S
        while True:
            began = time.monotonic()
            try:
                await self._hand_over(attachment)
                await attachment.tunnel_dropped.wait()
            except (OSError, HostError) as error:
                level = logging.WARNING if pause_s == _MAX_PAUSE_S else logging.DEBUG
                log.log(level, "Cannot connect sandbox %s to the gateway: %r", sandbox.id, error)
            # A guest can break its tunnel at will, and must not keep the daemon busy that way.
            if attachment.tunnel_dropped.is_set() and time.monotonic() - began > 1:
                pause_s = _FIRST_PAUSE_S
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)

    async def _hand_over(self, attachment: _Attachment) -> None:
        sandbox, guest = attachment.sandbox, attachment.guest
        if not attachment.attached:
            await guest.open_egress()
            fds = guest.egress.take()
            order = messages.Attach(sandbox.id, self.policies.for_gateway(sandbox.lease), list(fds))
            self.process.tell(order, list(fds.values()))
            attachment.attached = True
        tunnel = await guest.dial_tunnel()
        ends = [tunnel.read_fd, tunnel.write_fd]
        if not attachment.attached:
            close_all(ends)
            return
        self.process.tell(messages.SetTunnel(sandbox.id, tunnel.outlives_connections), ends)
        attachment.tunnel_dropped.clear()
        if not tunnel.outlives_connections:
            guest.call_before_saves(partial(self._close_tunnel, attachment))

    def _close_tunnel(self, attachment: _Attachment) -> None:
        """Makes visitors wait for the next tunnel. Else the gateway would notice its end by failing one."""
        if attachment.attached:
            self.process.tell(messages.CloseTunnel(attachment.sandbox.id))
        attachment.tunnel_dropped.set()

    def _on_report(self, report: messages.Report) -> None:
        match report:
            case messages.Decision() if attachment := self._attachments.get(report.sandbox_id):
                self._monitor.record_decision(attachment.sandbox, report)
            case messages.FindOwner(url_key, number):
                answer = partial(self._pass_owner_connection, self.process.pid, number)
                self._peers.follow_url_key(url_key, answer)
            case messages.InboundTraffic(sandbox_id):
                if sandbox_id in self._urls:
                    self._on_visit(sandbox_id)
                elif (attachment := self._attachments.get(sandbox_id)) and attachment.visitors:
                    attachment.sandbox.note_visit()
            case messages.HasDenials(sandbox_id) if attachment := self._attachments.get(sandbox_id):
                attachment.has_denials = True
            case messages.TunnelDropped(sandbox_id) if attachment := self._attachments.get(sandbox_id):
                attachment.tunnel_dropped.set()

    def _pass_owner_connection(self, asker: int | None, number: int, fds: Sequence[int]) -> None:
        if asker and self.process.pid == asker:
            self.process.tell(messages.OwnerConnection(number), fds)
        else:
            close_all(fds)

    def _on_gateway_start(self) -> None:
        for sandbox_id, urls in self._urls.items():
            self.process.tell(messages.SetUrls(sandbox_id, urls))

    def _on_gateway_exit(self) -> None:
        if not self._closed:
            log.warning("The gateway stopped or did not answer. Sandboxes have no network until it is back")
        for attachment in self._attachments.values():
            attachment.attached = attachment.has_denials = False
            attachment.tunnel_dropped.set()
        if self.process.is_listening and not self._closed:
            self._tasks.start(self._restart_for_visitors())

    async def _restart_for_visitors(self) -> None:
        await asyncio.sleep(_RESTART_PAUSE_S)
        self.process.start()
