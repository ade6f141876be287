"""Cuts sandboxes off, and keeps them as evidence."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from vmpool.errors import SandboxGone
from vmpool.host.tasks import uncancellable
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.sandboxes.sandbox import Sandbox


async def quarantine(
    manager: SandboxManager, sandboxes: Iterable[Sandbox], why: str
) -> dict[str, str | None]:
    """Quarantines sandboxes. Returns, for each that still existed, why it could not be saved, or None."""
    outcomes: dict[str, str | None] = {}

    async def one(sandbox: Sandbox) -> None:
        with suppress(SandboxGone):
            await manager.cut_network(sandbox, why, quarantine=True)
            outcomes[sandbox.id] = await manager.save_evidence(sandbox)

    await uncancellable(asyncio.gather(*map(one, sandboxes)))
    return outcomes
