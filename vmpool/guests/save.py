"""Saves a guest that is in use, and estimates what that takes."""

import logging
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from vmpool import deadlines
from vmpool.errors import HostError, disk_full, host_error
from vmpool.guests.guest import Guest
from vmpool.runtimes.interface import SaveCost

log = logging.getLogger(__name__)

_FULL_BYTES = 1 << 20


def cost_of_saving(guest: Guest, lasting: bool) -> SaveCost:
    """Estimates what saving the guest takes. A `lasting` save also keeps its programs and images. Blocks."""
    try:
        cost = guest.runtime.save_cost(guest.machine, guest.spec)
    except OSError as error:
        guest.link.check_open()
        raise host_error(error, "save the sandbox") from None
    if not lasting:
        return cost
    to_copy = (part for part in guest.origin.parts.values() if not guest.artifacts.entry_of(part).exists())
    return replace(cost, disk_mib=cost.disk_mib + (sum(part.size or 0 for part in to_copy) >> 20))


@asynccontextmanager
async def saved_into(guest: Guest, directory: Path, lasting: bool) -> AsyncIterator[None]:
    """Writes the guest into `directory`, and keeps it stopped during the block.

    Unless the block ends the guest, it then resumes, whatever fails. Run this through `Guest.exclusively`.
    `lasting` also flushes the guest's page cache, so that the saved disk is whole without the memory.
    """
    runtime, spec = await guest.open_runtime(), guest.spec
    flush_s = deadlines.RUNTIME_CALL_S * (4 + spec.memory_mib / 1024)
    await guest.link.call("settle", {"timeout_s": flush_s, "flush": lasting})
    try:
        try:
            await guest.link.quiesce()
        except OSError:
            raise HostError("Cannot save the sandbox: its agent did not stand still. Try again.") from None
        try:
            await runtime.save(guest.machine, spec, directory)
        except HostError as error:
            log.error("%s", error)
            # A runtime may crash on a failed write, and not say why.
            if shutil.disk_usage(directory).free < _FULL_BYTES:
                raise disk_full("Cannot save the sandbox", f" ({directory.parent})") from None
            raise
        yield
    finally:
        if not guest.ended:
            await guest.resume()
