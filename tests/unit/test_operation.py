"""The host's record of an operation's output."""

import random

from guest_agent.protocol import CHUNK_BYTES, WINDOW_BYTES, record_size
from vmpool.agent.call_id import CallId
from vmpool.agent.operation import Operation


async def test_the_agent_keeps_the_latest_mebibyte_for_a_restart_and_never_runs_out_of_window():
    operation = Operation("file.read", {"timeout_s": 60}, CallId.new(), lambda: None)
    sizes, ends, acknowledged = random.Random(0), [0], 0
    for _ in range(500):
        data = bytes(sizes.choice([1, 4096, sizes.randint(1, CHUNK_BYTES), CHUNK_BYTES]))
        operation.on_output(ends[-1], "data", data)
        ends.append(ends[-1] + record_size(data))
        if message := operation.mark_read():
            acknowledged = message[2]
            assert acknowledged in ends
            assert acknowledged <= ends[-1] - (1 << 20)
        assert ends[-1] + CHUNK_BYTES < acknowledged + WINDOW_BYTES
    operation.end(None)
