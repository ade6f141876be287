"""Visitors' connections to the ports of another node's sandboxes."""

import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from vmpool import ids
from vmpool.cluster.forwarder import Forwarder
from vmpool.cluster.members import Member, Members
from vmpool.errors import VmpoolError
from vmpool.host.streams import Streams, splice, streams_of
from vmpool.host.tasks import Tasks
from vmpool.service.service import Service
from vmpool.service.ports import visit


class PortProxy:
    def __init__(self, service: Service, members: Members, forwarder: Forwarder) -> None:
        self.tasks = Tasks()
        self._service = service
        self._members = members
        self._forwarder = forwarder

    @asynccontextmanager
    async def visit(self, sandbox_id: str, port: int, shown: str) -> AsyncIterator[Streams]:
        if owner := await self._members.find(ids.tag_in_id(sandbox_id)):
            entering = self._through(
                owner, "node.visit", {"sandbox": sandbox_id, "port": port, "shown": shown}
            )
        else:
            entering = visit(self._service, sandbox_id, port, shown)
        async with entering as streams:
            yield streams

    def follow_key(self, key: str, answer: Callable[[Sequence[int]], None]) -> None:
        self.tasks.start(self._follow_key(key, answer))

    async def _follow_key(self, key: str, answer: Callable[[Sequence[int]], None]) -> None:
        try:
            if owner := await self._members.find(ids.tag_in_url_key(key)):
                async with self._through(owner, "node.url", {"key": key}) as far:
                    ours, theirs = socket.socketpair()
                    answer([theirs.detach()])
                    async with streams_of(ours) as near:
                        await splice(near, far)
                        # The gateway has yet to read the end of the answer.
                        near[1].close()
                        await near[1].wait_closed()
                return
        except VmpoolError:
            pass
        except OSError:
            return
        answer([])

    @asynccontextmanager
    async def _through(self, owner: Member, name: str, parameters: dict[str, Any]) -> AsyncIterator[Streams]:
        link, _ = await self._forwarder.carry_and_hold(owner, self._forwarder.own_context(), name, parameters)
        try:
            yield link.streams
        finally:
            link.close()
