"""Carries visitors' connections to the ports of another node's sandboxes."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

from vmpool import ids
from vmpool.cluster.forwarder import Forwarder, own_context
from vmpool.cluster.members import Member, Members
from vmpool.errors import VmpoolError
from vmpool.host.streams import Streams, splice, streams_of
from vmpool.service.peers import Answer


@asynccontextmanager
async def tunnel_to(forwarder: Forwarder, owner: Member, name: str, **fields: Any) -> AsyncIterator[Streams]:
    """Makes a call after which its link carries a visitor's bytes, and gives that link."""
    link, _ = await forwarder.forward_and_hold(owner, own_context(), name, fields)
    with closing(link):
        yield link.streams


async def proxy_url(forwarder: Forwarder, members: Members, key: str, answer: Answer) -> None:
    """Calls `answer` with a descriptor that leads to the node of a URL, or with none."""
    if not (owner := await members.find(ids.tag_in_url_key(key))):
        answer([])
        return
    try:
        async with tunnel_to(forwarder, owner, "node.url", key=key) as far:
            ours, theirs = socket.socketpair()
            answer([theirs.detach()])
            async with streams_of(ours) as near:
                await splice(near, far)
                # The gateway has yet to read the end of the answer.
                near[1].close()
                await near[1].wait_closed()
    except VmpoolError:
        answer([])
    except OSError:
        pass
