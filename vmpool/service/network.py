"""Connects sandboxes to the gateway, and keeps it told of their policies and URLs.

A claim only starts to watch the sandbox's exits. The gateway first hears of a sandbox when that sends
something or gets a URL, so a policy adds no message to a claim.
"""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from vmpool import deadlines
from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.gateway.settings import gateway_settings
from vmpool.gateway.supervisor import Supervisor
from vmpool.host.tasks import Tasks, in_thread
from vmpool.service.policies import Policies
from vmpool.service.sandbox import Sandbox
from vmpool.text import printable

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.05, 5.0
_MAX_DENIALS = 20


class _Attachment:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.attached, self.dropped = asyncio.Event(), asyncio.Event()
        self.has_denials = False
        self.task: asyncio.Task[None] | None = None

    def drop(self) -> None:
        self.attached.clear()
        self.dropped.set()
        self.has_denials = False


class Network:
    def __init__(self, config: Config, state_dir: Path) -> None:
        self.policies = Policies(config)
        self._config = config
        self._state_dir = state_dir
        self._attachments: dict[str, _Attachment] = {}
        self._tasks = Tasks()
        self.gateway = Supervisor(self._on_event, self._on_gateway_exit)

    async def start(self) -> None:
        self.gateway.settings = await in_thread(lambda: gateway_settings(self._config, self._state_dir))
        if any(pool.allow for pool in self._config.pools.values()) or self._config.ports.listen:
            self.gateway.start()

    async def close(self) -> None:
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
            await sandbox.guest.open_exits()
            self.watch(sandbox)

    def attach(self, sandbox: Sandbox) -> _Attachment:
        if not (attachment := self._attachments.get(sandbox.lease.id)):
            attachment = self._attachments[sandbox.lease.id] = _Attachment(sandbox)
            attachment.task = self._tasks.start(self._keep_attached(attachment))
        return attachment

    def forget(self, sandbox: Sandbox) -> None:
        if attachment := self._attachments.pop(sandbox.lease.id, None):
            assert attachment.task
            attachment.task.cancel()
            if attachment.attached.is_set():
                self.gateway.tell("detach", {"sandbox": sandbox.lease.id})
            # Wakes those who wait for it.
            attachment.attached.set()

    async def enforce(self, sandbox: Sandbox) -> None:
        """Returns once nothing is open that the lease does not allow."""
        # Otherwise nothing is open, and the lease is read when the sandbox is attached.
        if (attachment := self._attachments.get(sandbox.lease.id)) and attachment.attached.is_set():
            with suppress(HostError):
                await self.gateway.ask("update", self._terms(sandbox))

    async def publish(self, sandbox: Sandbox) -> None:
        """Returns once the lease's URLs work."""
        try:
            await asyncio.wait_for(self.attach(sandbox).attached.wait(), deadlines.RECONNECT_S)
        except TimeoutError:
            raise HostError(
                "The gateway cannot reach the sandbox. Try again, or see the daemon's log."
            ) from None
        await self.gateway.ask("update", self._terms(sandbox))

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
            denials = await self.gateway.ask("denials", {"sandbox": sandbox.lease.id})
        found = list(denials.items())[:_MAX_DENIALS] if isinstance(denials, dict) else []
        return {printable(str(place), 300): printable(str(reason), 80) for place, reason in found}

    def _terms(self, sandbox: Sandbox) -> dict[str, Any]:
        lease = sandbox.lease
        return {"sandbox": lease.id, "urls": lease.urls, **self.policies.terms(lease)}

    async def _keep_attached(self, attachment: _Attachment) -> None:
        sandbox, pause_s = attachment.sandbox, _FIRST_PAUSE_S
        while True:
            began = time.monotonic()
            try:
                await self._hand_over(attachment)
                await attachment.dropped.wait()
            except (OSError, HostError) as error:
                log.log(
                    logging.WARNING if pause_s == _MAX_PAUSE_S else logging.DEBUG,
                    "Cannot connect sandbox %s to the gateway: %r",
                    sandbox.lease.id,
                    error,
                )
            # A guest can break its tunnel at will, and must not keep the daemon busy that way.
            pause_s = _FIRST_PAUSE_S if time.monotonic() - began > 2 * _MAX_PAUSE_S else pause_s
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)

    async def _hand_over(self, attachment: _Attachment) -> None:
        guest = attachment.sandbox.guest
        await guest.open_exits()
        async with asyncio.timeout(deadlines.RECONNECT_S):
            tunnel = await guest.dial_tunnel()
        fds = {"tunnel_in": tunnel.read_fd, "tunnel_out": tunnel.write_fd, **guest.exits.take()}
        details = {"fds": list(fds), "tunnel_outlives": tunnel.outlives_connections}
        self.gateway.tell("attach", self._terms(attachment.sandbox) | details, list(fds.values()))
        attachment.dropped.clear()
        attachment.attached.set()

    def _on_event(self, event: str, sandbox_id: str) -> None:
        if not (attachment := self._attachments.get(sandbox_id)):
            return
        if event == "denied":
            attachment.has_denials = True
        elif event == "visited":
            attachment.sandbox.note_visit()
        elif event == "dropped":
            attachment.drop()

    def _on_gateway_exit(self) -> None:
        for attachment in self._attachments.values():
            attachment.drop()
