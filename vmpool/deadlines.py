"""Holds vmpool's own deadlines, which one setting stretches on a slow or emulated host."""

import os

from vmpool.errors import HostError


def _read_scale() -> float:
    text = os.environ.get("VMPOOL_TIME_SCALE") or "1"
    try:
        if 1 <= float(text) <= 1000:
            return float(text)
    except ValueError:
        pass
    raise HostError(f"VMPOOL_TIME_SCALE is {text!r}. Set it to a number from 1 to 1000, or unset it.")


SCALE = _read_scale()

BOOT_S = 20 * SCALE
"""From a runtime's start until the agent in it answers."""
RUNTIME_CALL_S = 30 * SCALE
"""One step of a runtime. Writing or loading a snapshot may instead stand idle for this long."""
LONGEST_SAVE_S = 3600 * SCALE
"""Writing or loading a snapshot, however busy the runtime is."""
HANDSHAKE_S = 0.25 * SCALE
"""The first try at a handshake. Each further try gets twice as long."""
NUDGE_S = 0.005 * SCALE
"""Between writes to a vsock connection that has not answered yet."""
RECONNECT_S = 10 * SCALE
"""All tries at a handshake with an agent that is already running."""
AGENT_GRACE_S = 10 * SCALE
"""How long an agent may overrun an operation's time-out or cancellation before it counts as dead."""
PICK_UP_S = 30 * SCALE
"""How long a client waits for its daemon to come back, and a daemon that is back for its clients."""
TEARDOWN_S = 20 * SCALE
"""Until the killed processes of a machine are gone."""
FIRST_REQUEST_S = 10 * SCALE
"""For a new TCP connection to show who is calling."""
STALLED_REQUEST_S = 20 * SCALE
"""For the next bytes of a request that has begun."""
UNREAD_RESULT_S = 1 * SCALE
UNREAD_STREAM_S = 10 * SCALE
"""For a client to read on, while its tenant has too much output waiting."""
LINGER_S = 2 * SCALE
"""For a client to read why its connection is closed."""
