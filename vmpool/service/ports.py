"""Connects a visitor to a port that is named by its number and its sandbox's id, and not by a URL."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from hmac import compare_digest

from vmpool import ids
from vmpool.errors import NotAllowed
from vmpool.host.streams import Streams, streams_of
from vmpool.service.auth.keys import Credential
from vmpool.service.caller import Caller
from vmpool.service.sandboxes.table import no_such_sandbox
from vmpool.service.service import Service
from vmpool.service.state import LocalState


@asynccontextmanager
async def connect_to_port(service: Service, name: str, port: int, traffic_key: str) -> AsyncIterator[Streams]:
    """Gives a connection on which the gateway of the sandbox's node passes one HTTP request on.

    `name` is the sandbox's id as E2B's SDKs know it, with the secret that opens public ports.
    """
    if remote := await service.peers.connect_to_port(name, port, traffic_key):
        async with remote as streams:
            yield streams
        return
    sandbox_id = ids.without_secret(name)
    caller = _admit(service.local, sandbox_id, name.removeprefix(sandbox_id), traffic_key)
    async with service.local.auth.while_valid(caller.token) if caller.token else nullcontext():
        sandbox = await service.manager.use(caller, sandbox_id)
        sandbox.lease.check_not_cut()
        with service.gateway.visiting(sandbox, port) as connection:
            async with streams_of(connection.dup()) as streams:
                yield streams


def _admit(local: LocalState, sandbox_id: str, secret: str, traffic_key: str) -> Caller:
    local.phase.check_is_serving()
    if traffic_key and (caller := local.keys.find(sandbox_id, Credential("traffic", traffic_key))):
        return caller
    sandbox = local.sandboxes.by_id.get(sandbox_id)
    if not (sandbox and sandbox.lease.keys and compare_digest(secret, sandbox.lease.port_secret)):
        raise no_such_sandbox(sandbox_id)
    if sandbox.lease.quarantine or not (sandbox.lease.public_ports and local.config.now.e2b.public_ports):
        raise NotAllowed(
            "This sandbox's ports need its traffic token, in the header E2B-Traffic-Access-Token."
        )
    return Caller(sandbox.lease.tenant, sandbox=sandbox_id, by_key=True)
