"""Saves the sandboxes of a daemon that stops."""

import asyncio

from vmpool.errors import SandboxGone, VmpoolError
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.sandboxes.sandbox import Sandbox
from vmpool.service.sandboxes.table import SandboxTable


async def pause_all(manager: SandboxManager, table: SandboxTable) -> list[str]:
    """Pauses every sandbox that lasts, whatever the quotas. Returns a line for each that could not be."""
    problems = []

    async def pause(sandbox: Sandbox) -> None:
        try:
            if sandbox.lease.quarantine:
                if problem := await manager.save_evidence(sandbox):
                    problems.append(f"{sandbox.id}: {problem}")
            elif not sandbox.lease.once:
                await manager.pause(sandbox, "daemon_stopped", urgent=True)
        except SandboxGone:
            pass
        except VmpoolError as error:
            problems.append(f"{sandbox.id}: {error}")

    await asyncio.gather(*map(pause, list(table.resident.values())))
    return problems
