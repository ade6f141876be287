"""The listener's end leaves no connection half opened."""

import asyncio
import socket

import pytest

from vmpool.fronts.accepting import Acceptor


@pytest.mark.parametrize("turns", range(1, 7))
async def test_a_connection_that_opens_as_the_listener_closes_is_whole_or_known_to_be_lost(turns):
    transports = {}

    class Noting(asyncio.Protocol):
        def __init__(self, door):
            self.door = door

        def connection_made(self, transport):
            transports[self] = self.door.transport = transport

        def connection_lost(self, error):
            del transports[self]

    listener = socket.create_server(("127.0.0.1", 0))
    acceptor = Acceptor(listener, None, Noting)
    with socket.create_connection(listener.getsockname()):
        for _ in range(turns):
            await asyncio.sleep(0)
        acceptor.close()
        await asyncio.sleep(0.01)
        for transport in list(transports.values()):
            # As uvicorn does to each connection that it knows of.
            transport.write(b"goodbye")
            transport.close()
    await asyncio.sleep(0.01)
    assert not transports
