"""Serves the methods that make, find, change and end sandboxes."""

import asyncio
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vmpool.errors import BadRequest, NotAllowed, SandboxGone
from vmpool.guests.restore import RestoreOptions
from vmpool.rpc import requests
from vmpool.saved.lease import Lease
from vmpool.saved.store import paused_key
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method, Route
from vmpool.service.api.views import Views
from vmpool.service.auth.keys import key_of
from vmpool.service.lifecycle.create import SandboxFactory, check_timeout
from vmpool.service.lifecycle.fork import Forker
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.sandboxes.sandbox import Cause, Sandbox, is_paused
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.sidecars.urls import Urls
from vmpool.service.state import LocalState


@dataclass(frozen=True)
class SandboxHandlers:
    """Serves the methods on a sandbox's life and its lease."""

    local: LocalState
    manager: SandboxManager
    factory: SandboxFactory
    forker: Forker
    gateway: GatewayClient
    urls: Urls
    views: Views

    @Method("create", route=Route.PLACED)
    async def create(self, context: Context, request: requests.Create) -> dict[str, Any]:
        """Makes a sandbox that lasts."""
        sandbox = await self.factory.create(context.caller, request, context.call_id)
        if request.tied:
            sandbox.hold()
            self._end_with_the_connection(context, sandbox)
        if request.key:
            # After the reply. Such a caller comes over HTTP, and takes milliseconds to make its next call.
            asyncio.get_running_loop().call_soon(sandbox.expect_a_call)
        return self._describe_with_key(context, sandbox)

    @Method("fork")
    async def fork(self, context: Context, request: requests.Fork) -> list[dict[str, Any]]:
        """Makes running copies."""
        if context.caller.sandbox is not None:
            raise NotAllowed("This token reaches only one sandbox, and may not make another.")
        check_timeout(self.local.config.now.limits, request.term_s)
        children = await self.forker.fork(context.caller, request, context.call_id)
        return [self._describe_with_key(context, child) for child in children]

    @Method("get", audit=Audit.IF_FAILED)
    async def get(self, context: Context, request: requests.OnSandbox) -> dict[str, Any]:
        """Describes a sandbox, and leaves a paused one paused."""
        return self.views.describe(self._find(context, request))

    @Method("connect")
    async def connect(self, context: Context, request: requests.Connect) -> dict[str, Any]:
        """Resumes the sandbox if need be, and gives a key. A running sandbox's time-out only grows."""

        def change(lease: Lease) -> Lease:
            lease = replace(lease, keys=self.local.keys.add(lease.keys, caller, lease.id))
            if lease.deadline is None or caller.is_scoped:
                return lease
            is_later = time.time() + request.term_s > lease.deadline
            return lease.with_deadline_in(request.term_s) if resumed or is_later else lease

        check_timeout(self.local.config.now.limits, request.term_s)
        caller, sandbox = context.caller, self._find(context, request)
        async with self.manager.running(caller, sandbox, RestoreOptions(request.from_disk)) as resumed:
            await self.manager.update_locked(sandbox, change)
            return self._describe_with_key(context, sandbox) | {"resumed": resumed}

    @Method("tie", audit=Audit.IF_FAILED, endless=True)
    async def tie(self, context: Context, request: requests.OnSandbox) -> None:
        """Ties a sandbox to the connection. It never returns, so a client picks it up after a restart."""
        sandbox = self._find(context, request)
        self._end_with_the_connection(context, sandbox)
        with sandbox.held():
            await asyncio.Event().wait()

    @Method("term.set", who="tenant")
    async def set_timeout(self, context: Context, request: requests.SetTimeout) -> None:
        """Starts a running sandbox's time-out anew."""

        def change(lease: Lease) -> Lease:
            if sandbox.is_paused:
                raise is_paused(sandbox.id)
            until = self._within_lifetime(lease, request.term_s)
            return replace(lease.with_deadline_in(request.term_s), expires_at=max(lease.expires_at, until))

        sandbox = self._find(context, request)
        await self.manager.update(sandbox, change)

    @Method("extend", who="tenant")
    async def extend(self, context: Context, request: requests.Extend) -> None:
        """Makes a sandbox last at least so much longer, used or not."""

        def change(lease: Lease) -> Lease:
            until = self._within_lifetime(lease, request.seconds)
            lease = replace(lease, expires_at=max(lease.expires_at, until))
            if lease.deadline is None:
                return replace(lease, idle_not_before=max(lease.idle_not_before, until))
            return replace(lease, deadline=max(lease.deadline, until))

        sandbox = self._find(context, request)
        async with self.manager.running(context.caller, sandbox):
            await self.manager.update_locked(sandbox, change)

    @Method("network.set", who="tenant")
    async def set_network(self, context: Context, request: requests.SetNetwork) -> None:
        """Replaces a sandbox's rules. From an admin it also undoes a cut, outside quarantine."""

        def change(lease: Lease) -> Lease:
            if not context.caller.admin:
                lease.check_not_cut()
            allow, deny = self.gateway.policies.narrow(lease.pool, request.allow, request.deny)
            return replace(lease, allow=allow, deny=deny, cut=lease.quarantine)

        await self.manager.update(self._find(context, request), change)

    @Method("url")
    async def url(self, context: Context, request: requests.OnPort) -> str:
        """Returns the URL of a port, which is the same until it is revoked."""
        sandbox = self._find(context, request)
        await self.manager.update(sandbox, partial(self.urls.grant, request.port))
        sandbox.lease.check_not_cut()
        return self.urls.url_of(sandbox.lease, request.port)

    @Method("url.revoke", audit=Audit.BEST_EFFORT)
    async def revoke_url(self, context: Context, request: requests.OnPort) -> None:
        """Ends a port's URL, and its visitors' connections."""

        def change(lease: Lease) -> Lease:
            kept = {key: port for key, port in lease.urls.items() if port != request.port}
            return replace(lease, urls=kept)

        await self.manager.update(self._find(context, request), change)

    @Method("pause", audit=Audit.BEST_EFFORT)
    async def pause(self, context: Context, request: requests.OnSandbox) -> bool:
        """Pauses a sandbox, and says whether it was running."""
        return await self.manager.pause(self._find(context, request))

    @Method("resume")
    async def resume(self, context: Context, request: requests.Resume) -> None:
        """Resumes a paused sandbox. From an admin it also ends a quarantine."""
        options = RestoreOptions(request.from_disk, context.caller.consents(request.accept_old_runtime))
        sandbox = self._find(context, request)
        if sandbox.lease.quarantine:
            await self.manager.release(sandbox, options)
        else:
            async with self.manager.running(context.caller, sandbox, options):
                pass

    @Method("kill", audit=Audit.BEST_EFFORT)
    async def kill(self, context: Context, request: requests.OnSandbox) -> bool:
        """Ends a sandbox, and says whether it still existed."""
        is_admin, key = context.caller.admin, paused_key(request.sandbox)
        if is_admin and key in self.local.saved.unreadable:
            await asyncio.wait([self.local.saved.remove(key)])
            return True
        try:
            sandbox = self._find(context, request)
        except SandboxGone as error:
            if error.reason in ("not_found", "quarantined"):
                raise
            return False
        has_ended = await self.manager.kill(sandbox, Cause("killed", "it was killed on request"), is_admin)
        if not (has_ended or is_admin):
            sandbox.lease.check_not_quarantined()
        return has_ended

    def _find(self, context: Context, request: requests.OnSandbox) -> Sandbox:
        return self.local.sandboxes.find(context.caller, request.sandbox)

    def _describe_with_key(self, context: Context, sandbox: Sandbox) -> dict[str, Any]:
        shown = self.views.describe(sandbox)
        if sandbox.lease.keys:
            shown["key"] = key_of(sandbox.lease.keys, context.caller)
        return shown

    def _end_with_the_connection(self, context: Context, sandbox: Sandbox) -> None:
        cause = Cause("killed", "the client that it belonged to left")
        context.on_leaving.append(partial(self.manager.kill_soon, sandbox, cause))

    def _within_lifetime(self, lease: Lease, seconds: float) -> float:
        most_s, until = self.local.config.now.limits.max_lifetime_s, time.time() + seconds
        if until > lease.created_at + lease.paused_s + most_s:
            raise BadRequest(f"That would take the sandbox past {most_s:g} s (limits.max_lifetime_s).")
        return until
