"""Carries visitors' connections to the ports of another node's sandboxes."""

import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from vmpool import ids
from vmpool.cluster.forwarder import Forwarder, own_context
from vmpool.cluster.members import Member, Members
from vmpool.errors import VmpoolError
from vmpool.host.streams import Streams, splice, streams_of
from vmpool.host.tasks import Tasks


class PortProxy:
    """Splices a visitor's connection onto a link to the sandbox's node."""

    def __init__(self, members: Members, forwarder: Forwarder) -> None:
        self.tasks = Tasks()
        self._members = members
        self._forwarder = forwarder

    async def connect_to_port(
        self, sandbox_id: str, port: int, traffic_key: str
    ) -> AbstractAsyncContextManager[Streams] | None:
        """Returns the way to a port of another node's sandbox, or None if no other node has the sandbox."""
        if not (owner := await self._members.find(ids.tag_in_id(sandbox_id))):
            return None
        return self._through(owner, "node.visit", {"sandbox": sandbox_id, "port": port, "shown": traffic_key})

    def follow_url_key(self, key: str, answer: Callable[[Sequence[int]], None]) -> None:
        """Calls `answer` with a descriptor that leads to the node of a URL, or with none."""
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
        link, _ = await self._forwarder.forward_and_hold(owner, own_context(), name, parameters)
        try:
            yield link.streams
        finally:
            link.close()
