"""Visits to a port that is named by its number and its sandbox's id, and not by a URL."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from vmpool.errors import NotAllowed
from vmpool.host.streams import Streams, streams_of
from vmpool.service.caller import Caller
from vmpool.service.keys import Proof
from vmpool.service.pausing import lease_in
from vmpool.service.roster import no_such_sandbox
from vmpool.service.service import Service


@asynccontextmanager
async def visit(service: Service, sandbox_id: str, port: int, shown: str) -> AsyncIterator[Streams]:
    """Gives a connection on which the gateway passes one HTTP request on. `shown` is a traffic key."""
    caller = _admit(service, sandbox_id, shown)
    async with service.access.while_valid(caller.token) if caller.token else nullcontext():
        sandbox = await service.pausing.awake(caller, sandbox_id)
        sandbox.lease.check_not_cut()
        with service.network.visiting(sandbox, port) as connection:
            async with streams_of(connection.dup()) as streams:
                yield streams


def _admit(service: Service, sandbox_id: str, shown: str) -> Caller:
    service.check_is_serving()
    keys = service.access.keys
    if shown and (caller := keys.find(sandbox_id, Proof("traffic", shown))):
        return caller
    found = service.roster.running.get(sandbox_id) or service.shelf.paused(sandbox_id)
    if not found or not (lease := lease_in(found)).keys:
        raise no_such_sandbox(sandbox_id)
    if lease.quarantine or not (lease.public_ports and service.config.now.e2b.public_ports):
        raise NotAllowed(
            "This sandbox's ports need its traffic token, in the header E2B-Traffic-Access-Token."
        )
    return Caller(lease.tenant, sandbox=sandbox_id, by_key=True)
