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
from vmpool.service.auth.keys import as_holder, key_of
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
        sandbox = await self.factory.create(
            context.caller, request, context.call_id, request.once, preloaded=context.for_a_model
        )
        if request.tied:
            sandbox.hold()
            cause = Cause("killed", "the client that it belonged to left")
            context.on_leaving.append(partial(self.manager.kill_soon, sandbox, cause))
        if request.key:
            # After the reply. Such a caller comes over HTTP, and takes milliseconds to make its next call.
            asyncio.get_running_loop().call_soon(sandbox.expect_a_call)
        return self._describe_with_key(context, sandbox)

    @Method("preload", route=Route.HERE, audit=Audit.IF_FAILED)
    async def preload(self, context: Context, request: requests.OnPool) -> None:
        """Takes notice that a model will want a sandbox, so that one with pandas is ready by then."""
        self.factory.pools.preload(self.factory.pool_name(context.caller, request.pool))

    @Method("fork")
    async def fork(self, context: Context, request: requests.Fork) -> list[dict[str, Any]]:
        """Makes running copies."""
        if context.caller.sandbox is not None:
            raise NotAllowed("This token reaches only one sandbox, and may not make another.")
        check_timeout(self.local.config.now.limits, request.term_s)
        children = await self.forker.fork(context.caller, request, context.call_id)
        return [
            self._describe_with_key(context, child) | {"notes": child.pending_notes} for child in children
        ]

    @Method("get", audit=Audit.IF_FAILED)
    async def get(self, context: Context, request: requests.OnSandbox) -> dict[str, Any]:
        """Describes a sandbox, and leaves a paused one paused."""
        return self.views.describe(self._find(context, request))

    @Method("connect")
    async def connect(self, context: Context, request: requests.Connect) -> dict[str, Any]:
        """Resumes the sandbox if need be, and gives a key. A running sandbox's time-out only grows."""

        def change(lease: Lease) -> Lease:
            lease = replace(lease, keys=self.local.keys.add(lease.keys, caller, lease.id))
            if caller.is_scoped:
                return lease
            lease = replace(lease, paused_by_user=False)
            if lease.deadline is None:
                return lease
            is_later = time.time() + request.term_s > lease.deadline
            return lease.with_deadline_in(request.term_s) if was_paused or is_later else lease

        check_timeout(self.local.config.now.limits, request.term_s)
        caller, sandbox = context.caller, self._find(context, request)
        looked_running = sandbox.looks_running and sandbox.is_paused
        async with self.manager.running(caller, sandbox, RestoreOptions(request.from_disk)) as resumed:
            was_paused = resumed and not looked_running
            await self.manager.update_locked(sandbox, change)
            return self._describe_with_key(context, sandbox) | {"resumed": was_paused}

    @Method("tie", audit=Audit.BEST_EFFORT, endless=True)
    async def tie(self, context: Context, request: requests.OnSandbox) -> None:
        """Keeps a sandbox from being idle for as long as the connection lasts, and then lets it go.

        It never returns, so a client picks it up after a restart.
        """
        sandbox = self._find(context, request)
        context.on_leaving.append(lambda: self.manager.in_background(self.manager.let_go(sandbox)))
        with sandbox.held():
            await asyncio.Event().wait()

    @Method("term.set", who="tenant")
    async def set_timeout(self, context: Context, request: requests.SetTimeout) -> None:
        """Starts a running sandbox's time-out anew."""

        def change(lease: Lease) -> Lease:
            if not sandbox.looks_running:
                raise is_paused(sandbox.id)
            # As on E2B, a time-out is cut short to the longest lifetime.
            deadline = min(time.time() + request.term_s, self._latest_end(lease))
            term_s = min(request.term_s, self.local.config.now.limits.max_lifetime_s)
            return replace(
                lease, deadline=deadline, term_s=term_s, expires_at=max(lease.expires_at, deadline)
            )

        sandbox = self._find(context, request)
        await self.manager.update(sandbox, change)

    @Method("extend", who="tenant")
    async def extend(self, context: Context, request: requests.Extend) -> None:
        """Makes a sandbox last at least so much longer, used or not."""

        def change(lease: Lease) -> Lease:
            if (until := time.time() + request.seconds) > self._latest_end(lease):
                most_s = self.local.config.now.limits.max_lifetime_s
                raise BadRequest(f"That would take the sandbox past {most_s:g} s (limits.max_lifetime_s).")
            lease = replace(lease, expires_at=max(lease.expires_at, until))
            if lease.deadline is None:
                return replace(lease, idle_not_before=max(lease.idle_not_before, until))
            return replace(lease, deadline=max(lease.deadline, until))

        sandbox = self._find(context, request)
        async with self.manager.running(context.caller, sandbox):
            await self.manager.update_locked(sandbox, change)

    @Method("network.set", who="tenant")
    async def set_network(self, context: Context, request: requests.SetNetwork) -> None:
        """Replaces the lists of rules that are given. An admin's reset also lifts a cut."""

        def change(lease: Lease) -> Lease:
            if not context.caller.admin:
                lease.check_not_cut()
            allow, deny = self.gateway.policies.narrow(lease.pool, request.allow, request.deny)
            if request.reset:
                cut = lease.cut if request.keep_cut else lease.quarantine
                return replace(lease, allow=allow, deny=deny, cut=cut)
            allow = lease.allow if request.allow is None else allow
            return replace(lease, allow=allow, deny=lease.deny if request.deny is None else deny)

        sandbox = self._find(context, request)
        if request.allow is None and request.deny is None and not request.reset:
            raise BadRequest("Give `allow` or `deny`, or `reset` for all that the pool allows.")
        await self.manager.update(sandbox, change)

    @Method("url")
    async def url(self, context: Context, request: requests.OnPort) -> str:
        """Returns the URL of a port, which is the same until it is revoked."""
        sandbox = self._find(context, request)
        self.urls.check_reach(context.is_local)
        holder = as_holder(context.caller) if context.caller.is_end_user else None
        await self.manager.update(sandbox, partial(self.urls.grant, request.port, holder))
        sandbox.lease.check_not_cut()
        return self.urls.url_of(sandbox.lease, request.port, holder)

    @Method("url.revoke", audit=Audit.BEST_EFFORT)
    async def revoke_url(self, context: Context, request: requests.OnPort) -> None:
        """Ends a port's URL, and its visitors' connections."""

        def change(lease: Lease) -> Lease:
            return lease.without_urls([key for key, port in lease.urls.items() if port == request.port])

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
            await self.manager.release(sandbox, context.caller, options)
            return
        async with self.manager.running(context.caller, sandbox, options):
            if sandbox.lease.paused_by_user:
                await self.manager.update_locked(sandbox, partial(replace, paused_by_user=False))

    @Method("kill", audit=Audit.BEST_EFFORT)
    async def kill(self, context: Context, request: requests.Kill) -> bool:
        """Ends a sandbox, and says whether this call ended it."""
        # Evidence goes only when an admin names it. What an unreadable save holds is unknown.
        force, key = context.caller.admin and not request.spare_evidence, paused_key(request.sandbox)
        if force and key in self.local.saved.unreadable:
            await asyncio.wait([self.local.saved.remove(key)])
            return True
        try:
            sandbox = self._find(context, request)
        except SandboxGone as error:
            if error.reason in ("not_found", "quarantined"):
                raise
            return False
        if request.spare_paused and sandbox.lease.paused_by_user and not sandbox.was_used:
            return False
        has_ended = await self.manager.kill(sandbox, Cause("killed", "it was killed on request"), force)
        if not (has_ended or force):
            sandbox.lease.check_not_quarantined()
        return has_ended

    def _find(self, context: Context, request: requests.OnSandbox) -> Sandbox:
        return self.local.sandboxes.find(context.caller, request.sandbox)

    def _describe_with_key(self, context: Context, sandbox: Sandbox) -> dict[str, Any]:
        shown = self.views.describe(sandbox)
        if sandbox.lease.keys:
            shown["key"] = key_of(sandbox.lease.keys, context.caller)
        return shown

    def _latest_end(self, lease: Lease) -> float:
        return lease.created_at + lease.paused_s + self.local.config.now.limits.max_lifetime_s
