"""Saves a guest that is in use, and starts guests from what was saved."""

import logging
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from vmpool import deadlines
from vmpool.config import Config
from vmpool.errors import HostError, disk_full, host_error
from vmpool.host.cpu import cpu_identity, cpu_mismatch
from vmpool.host.tasks import in_thread
from vmpool.pool.guest import Guest
from vmpool.pool.origin import Origin
from vmpool.pool.restorer import Grants, Restorer
from vmpool.runtimes.interface import SaveCost
from vmpool.runtimes.selection import RUNTIMES
from vmpool.saved.kept import Kept
from vmpool.saved.shelf import Saved

log = logging.getLogger(__name__)

_FULL_BYTES = 1 << 20


def cost_of_saving(guest: Guest, kept: Kept, lasting: bool) -> SaveCost:
    """Estimates what saving the guest takes. A `lasting` save also keeps its programs and images. Blocks."""
    try:
        cost = RUNTIMES[guest.runtime].save_cost(guest.machine, guest.spec)
    except OSError as error:
        guest.link.check_open()
        raise host_error(error, "save the sandbox") from None
    parts = Origin.parse(guest.origin).parts.values() if lasting else ()
    unkept_bytes = sum(part.size or 0 for part in parts if not kept.entry_of(part).exists())
    return replace(cost, disk_mib=cost.disk_mib + (unkept_bytes >> 20))


@asynccontextmanager
async def saved_into(guest: Guest, kept: Kept, directory: Path, lasting: bool) -> AsyncIterator[None]:
    """The guest stands still during the block. Unless it is ended there, it goes on, whatever fails.

    Run this through `Guest.exclusively`. `lasting` also makes the saved disk whole without the memory.
    """
    origin = Origin.parse(guest.origin)
    runtime = await in_thread(lambda: origin.open_runtime(kept))
    spec = guest.spec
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


def check_restorable(
    saved: Saved, config: Config, what: str, old_runtime: bool, from_disk: bool = False
) -> None:
    """`old_runtime` is the operator's consent."""
    origin = Origin.parse(saved.manifest.origin)
    if not old_runtime and (
        minimum := RUNTIMES[origin.runtime].unmet_minimum(config, origin.runtime_version)
    ):
        raise HostError(
            f"{what} runs only on {origin.runtime} {origin.runtime_version}, below this host's minimum of "
            f"{minimum}. Its data is kept. An operator can accept that with `--accept-old-runtime`."
        )
    if from_disk and not RUNTIMES[origin.runtime].capabilities.has_disk:
        raise HostError(f"{what} cannot start from its disk: {origin.runtime} saves files and memory as one.")
    if not from_disk and (mismatch := cpu_mismatch(saved.manifest.cpu, cpu_identity())):
        raise not_restorable(saved, what, f"{mismatch}.")


def not_restorable(saved: Saved, what: str, why: str) -> HostError:
    offer = ""
    if RUNTIMES[saved.manifest.origin["runtime"]].capabilities.has_disk:
        offer = " To start it with its files but no variables or processes, use from_disk (`--from-disk`)."
    return HostError(f"The memory of {what} cannot be restored: {why} Its data is kept.{offer}")


async def restorer_for(
    origin: Origin, snapshot: Path, kept: Kept, grants: Grants, state_dir: Path
) -> Restorer:
    runtime = await in_thread(lambda: origin.open_runtime(kept))
    return Restorer(origin, runtime, origin.spec(kept), snapshot, grants, state_dir)
