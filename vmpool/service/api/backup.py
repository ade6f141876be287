"""Serves the daemon's part of a backup: a copy of all that tenants stored, and of what runs."""

import asyncio
import shutil
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vmpool.errors import VmpoolError
from vmpool.host.tasks import in_thread, uncancellable
from vmpool.images import tenant_images
from vmpool.rpc import requests
from vmpool.saved.store import paused_key
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.sandboxes.sandbox import Sandbox
from vmpool.service.state import LocalState

_AT_ONCE = 8


@dataclass(frozen=True)
class BackupHandlers:
    """Serves the method from which `vmpool backup` gets saves that no longer change."""

    local: LocalState
    manager: SandboxManager

    @Method("backup.stage", who="admin", audit=Audit.BEST_EFFORT, idempotent=False)
    async def stage(self, context: Context, request: requests.Request) -> dict[str, Any]:
        """Fills a directory that lasts as long as the connection. Returns it, and what it lacks."""
        saved = self.local.saved
        left_out: dict[str, str] = {}
        slots = asyncio.Semaphore(_AT_ONCE)

        async def copy(sandbox: Sandbox) -> None:
            target = directory / paused_key(sandbox.id)
            try:
                async with slots, sandbox.lock:
                    await uncancellable(self._copy_sandbox(sandbox, target))
            except (OSError, VmpoolError) as error:
                await in_thread(partial(shutil.rmtree, target, ignore_errors=True))
                if sandbox.id in self.local.sandboxes.by_id:
                    left_out[sandbox.id] = str(error)

        async with AsyncExitStack() as stack:
            directory = await stack.enter_async_context(saved.staging_dir("make the backup"))
            await uncancellable(
                asyncio.gather(*(copy(box) for box in self.local.sandboxes if not box.lease.once))
            )
            for key in list(saved.unreadable):
                await saved.link_into(key, directory / key)
            for key in list(saved.snapshots):
                if snapshot := saved.snapshots.get(key):
                    with snapshot.in_use():
                        await saved.link_into(key, directory / key)
            await self.local.tenant_images.link_into(directory / tenant_images.DIRECTORY)
            await self.local.audit.checkpoint()
            cleanup = stack.pop_all()
        context.on_leaving.append(lambda: self.manager.in_background(cleanup.aclose()))
        return {"directory": str(directory), "left_out": left_out}

    async def _copy_sandbox(self, sandbox: Sandbox, target: Path) -> None:
        if sandbox.is_paused:
            await self.local.saved.link_into(paused_key(sandbox.id), target)
        else:
            await self.manager.saver.copy_into(sandbox, target)
