"""The three promises of the agent's protocol, against the real agent on the real channel."""

import asyncio
import os
import random
from contextlib import asynccontextmanager

import pytest

from guest_agent import protocol
from vmpool import deadlines

pytestmark = pytest.mark.lab


@asynccontextmanager
async def fresh_guest(make_daemon):
    guest = await make_daemon().clone_source().clone()
    try:
        yield guest
    finally:
        await guest.remove()


async def run(link, script, stdin=b"", on_chunk=lambda: None):
    output = bytearray()

    def on_output(_, data):
        output.extend(data)
        on_chunk()

    arguments = {
        "source_bytes": len(script),
        "stdin": True,
        "stream": True,
        "timeout_s": 60 * deadlines.SCALE,
    }
    result = await link.call("command", arguments, script + stdin, on_output=on_output)
    assert result["exit_code"] == 0
    return output


async def test_work_survives_dropped_connections_and_runs_once(make_daemon):
    content, chunks = random.Random(3).randbytes(6 << 20), iter(range(1 << 30))
    async with fresh_guest(make_daemon) as guest:

        def drop_now_and_then():
            if next(chunks) in (0, 4, 8, 12):
                guest.link._on_drop(None)

        assert await run(guest.link, b"echo ran >>runs; cat", content, drop_now_and_then) == content
        assert next(chunks) > 12
        assert await run(guest.link, b"cat runs") == b"ran\n"


async def test_the_agent_refuses_an_argument_that_it_does_not_know(make_daemon):
    async with fresh_guest(make_daemon) as guest:
        script = b"touch ran"
        arguments = {"source_bytes": len(script), "timeout_s": 60 * deadlines.SCALE, "max_cpu_s": 1}
        result = await guest.link.call("command", arguments, script)
        assert (result["failure"], "'max_cpu_s'" in result["message"]) == ("refused", True)
        assert await run(guest.link, b"ls") == b""


async def test_a_handshake_recovers_from_a_half_sent_frame(make_daemon):
    async with fresh_guest(make_daemon) as guest:
        for length in (2, 40, -3):
            await guest.link.quiesce()
            channel = await guest.runtime.dial(guest.machine)
            start = [protocol.START, "torn", "file.make_directory", {"path": b"torn"}, 0]
            greeting = protocol.greeting(b"oldepoch", [protocol.HELLO, protocol.VERSIONS])
            os.write(channel.write_fd, greeting + protocol.frame(b"oldepoch", start)[:length])
            for fd in {channel.read_fd, channel.write_fd}:
                os.close(fd)
            await guest.link.connect(deadlines.RECONNECT_S)
            assert await run(guest.link, b"ls") == b""


@pytest.mark.slow
async def test_work_goes_on_while_the_agent_is_quiesced(make_daemon):
    async with fresh_guest(make_daemon) as guest:
        begun = asyncio.Event()
        call = asyncio.create_task(
            run(guest.link, b"for n in $(seq 20); do echo $n; sleep 0.02; done", on_chunk=begun.set)
        )
        await begun.wait()
        await guest.link.quiesce()
        await asyncio.sleep(0.2)
        await guest.link.connect(deadlines.RECONNECT_S, quiesced=True)
        assert (await call).split() == [b"%d" % number for number in range(1, 21)]
