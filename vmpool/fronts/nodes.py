"""Serves the other nodes of a cluster: the calls that they pass on, and their own questions."""

import asyncio
import socket
from contextlib import AbstractAsyncContextManager
from typing import Any

from vmpool.cluster.forwarder import caller_from_wire, caller_to_wire
from vmpool.cluster.links import keep_alive
from vmpool.cluster.members import BEAT_S
from vmpool.cluster.node import Node
from vmpool.errors import AtCapacity, NotFound
from vmpool.fronts.accepting import Acceptor, Door
from vmpool.fronts.rpc import Connection, RpcFront
from vmpool.host.streams import Streams, splice, streams_of, take_over
from vmpool.rpc import wire
from vmpool.service.api.context import Context
from vmpool.service.api.dispatch import Api
from vmpool.service.auth.keys import Credential
from vmpool.service.caller import DAEMON, Caller
from vmpool.service.ports import connect_to_port


class NodeFront(RpcFront):
    """Serves the RPC to other nodes, over the cluster's TLS."""

    alive_every_s = BEAT_S

    def __init__(self, api: Api, node: Node) -> None:
        super().__init__(api)
        self.node = node

    async def _listen(self, listener: socket.socket) -> Acceptor:
        return Acceptor(listener, self.node.cluster.server_tls, lambda door: _NodeConnection(self, door))


class _NodeConnection(Connection):
    """Serves one other node.

    TLS has shown that the other end has the cluster's secret, so its word on the caller holds.
    """

    is_a_node = True

    def __init__(self, front: NodeFront, door: Door) -> None:
        super().__init__(front, DAEMON)
        self._door = door
        self._node = front.node

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._door.note_in_use()
        keep_alive(transport.get_extra_info("socket"))
        super().connection_made(transport)

    async def _identify(self, owner: Caller, token: str | None, about: dict[str, Any]) -> tuple[Caller, str]:
        return caller_from_wire(about["caller"]), about["front"]

    async def _call(self, context: Context, method: str, parameters: Any, about: dict[str, Any]) -> Any:
        service, context.via = self._front.api.service, about["via"]
        context.is_local = about.get("local", False)
        service.local.phase.check_is_serving()
        match method:
            case "node.report":
                return self._node.heartbeat.report().model_dump()
            case "node.has_made":
                return bool(service.local.sandboxes.made_by(context.caller, context.call_id.name))
            case "node.find_key":
                found = service.local.keys.find(parameters["sandbox"], Credential(*parameters["proof"]))
                return found and caller_to_wire(found)
            case "node.visit":
                sandbox_id, port, key = parameters["sandbox"], parameters["port"], parameters["shown"]
                return await self._join(connect_to_port(service, sandbox_id, port, key))
            case "node.url":
                if not (connection := service.gateway.accept_forwarded(parameters["key"])):
                    raise NotFound("No sandbox is at this URL.")
                return await self._join(streams_of(connection))
        if about.get("if_ready") and not (
            context.call_id.is_repeat or self._node.placement.has_ready(parameters["pool"])
        ):
            raise AtCapacity("No clone is ready.", reason="not_ready")
        return await self._front.api.call(context, method, parameters)

    async def _join(self, entering: AbstractAsyncContextManager[Streams]) -> None:
        """Replies, and then relays a proxied client's bytes until the connection ends."""
        async with entering as inside:
            self._front.connections.discard(self)
            self.send([wire.RESULT, None])
            outside = take_over(self._transport)
            try:
                await splice(outside, inside)
            finally:
                outside[1].close()
