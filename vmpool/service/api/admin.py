"""Serves the methods with which an operator runs the daemon."""

import asyncio
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vmpool.errors import BadRequest, HostError, SandboxGone, VmpoolError, going_away, host_error
from vmpool.host.tasks import in_thread, uncancellable, until, wait_at_most
from vmpool.pool.manager import PoolManager
from vmpool.rpc import requests
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method, Route
from vmpool.service.api.views import matching
from vmpool.service.caches import Caches
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.lifecycle.stopping import pause_all
from vmpool.service.reload import Reloader
from vmpool.service.sandboxes.sandbox import Sandbox
from vmpool.service.sidecars.baselines import Baselines
from vmpool.service.state import LocalState
from vmpool.text import printable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdminHandlers:
    """Serves the methods that only an admin may call, but for those on tokens."""

    local: LocalState
    manager: SandboxManager
    pools: PoolManager
    reloader: Reloader
    baselines: Baselines
    caches: Caches

    @Method("stop", who="admin", audit=Audit.BEST_EFFORT, idempotent=False)
    async def stop(self, context: Context, request: requests.Stop) -> int:
        """Ends the daemon, and returns its pid. If a pause fails, the daemon goes on."""
        with self.local.phase.preparing_to_stop():
            if request.pause:
                await until(lambda: not self.local.admission.arriving)
                if problems := await pause_all(self.manager, self.local.sandboxes):
                    raise HostError(
                        f"The daemon was not stopped, since {len(problems)} sandboxes could not be paused. "
                        f"Those that were resume at their next call. {problems[0]} "
                        "`vmpool stop --kill` stops it all the same."
                    )
            self.local.phase.end("stopping", discards=not request.pause)
        return os.getpid()

    @Method("restart", who="admin", audit=Audit.BEST_EFFORT, idempotent=False)
    async def restart(self, context: Context, request: requests.Request) -> None:
        """Leaves the sandboxes to a new daemon, unless that would fail on the configuration file."""
        await in_thread(self.reloader.load)
        if self.local.phase.ending.done():
            raise going_away(self.local.phase.ending.result())
        self.local.phase.end("restarting", starts_the_next=True)

    @Method("drain", who="admin", audit=Audit.BEST_EFFORT)
    async def drain(self, context: Context, request: requests.Drain) -> int:
        """Takes no new sandbox from now on, or again does. Returns how many still run after the wait."""
        phase = self.local.phase
        if phase.is_draining == request.cancel:
            log.info("Taking sandboxes again" if request.cancel else "Draining")
        phase.is_draining = not request.cancel
        if request.cancel:
            return 0
        admission = self.local.admission
        drained = until(lambda: not admission.total.sandboxes or not phase.closed, 0.05)
        await wait_at_most(request.wait_s, drained)
        return admission.total.sandboxes

    @Method("reload", who="admin", audit=Audit.BEST_EFFORT)
    async def reload(self, context: Context, request: requests.Request) -> dict[str, list[str]]:
        """Applies the configuration file. The reload goes on if the caller leaves."""
        reloading = self.reloader.start()
        await asyncio.wait([reloading])
        if reloading.cancelled():
            raise going_away(self.local.phase.ending.result())
        if isinstance(outcome := reloading.result(), VmpoolError):
            raise outcome
        return outcome

    @Method("template.roll", who="admin")
    async def roll(self, context: Context, request: requests.Named) -> list[str]:
        """Moves the pools of a rebuilt template over to it."""
        return await self.pools.roll(request.name)

    @Method("prune", who="admin", audit=Audit.BEST_EFFORT)
    async def prune(self, context: Context, request: requests.Request) -> int:
        """Deletes this node's caches, and returns how many bytes they took."""
        try:
            return await self.caches.prune()
        except OSError as error:
            raise host_error(error, "prune the caches") from None

    @Method("quarantine", who="admin", route=Route.EACH_OWNER, audit=Audit.BEST_EFFORT)
    async def quarantine(self, context: Context, request: requests.Quarantine) -> dict[str, str | None]:
        """Quarantines the sandboxes that are named, or those of a tenant or labels.

        It returns, for each that still existed, why it could not be saved, or None.
        """
        table, caller = self.local.sandboxes, context.caller
        outcomes: dict[str, str | None] = {}

        async def one(sandbox: Sandbox) -> None:
            with suppress(SandboxGone):
                outcomes[sandbox.id] = await self.manager.quarantine(sandbox, printable(request.reason))

        if bool(request.sandboxes) == bool(request.tenant or request.labels):
            raise BadRequest("Give either ids, or a tenant or labels.")
        named = [table.find(caller, sandbox_id) for sandbox_id in request.sandboxes or ()]
        await uncancellable(asyncio.gather(*map(one, named or matching(table, caller, request))))
        return outcomes

    @Method("baseline", who="admin")
    async def baseline(self, context: Context, request: requests.Baseline) -> dict[str, Any]:
        """Shows what is usual for a template, or begins to learn that anew."""
        if request.relearn:
            self.baselines.forget(request.name)
        return self.baselines.describe(request.name)
