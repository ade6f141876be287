"""Measures what a program written for E2B waits, against the same SDK with nothing behind it."""

import os
from contextlib import ExitStack
from functools import partial

from vmpool.bench import peers
from vmpool.bench.figures import Figure, Goal, timed_ms
from vmpool.bench.harness import ANSWER, CELL, Harness
from vmpool.bench.latency import IDLE_S
from vmpool.daemon.private import VMPOOL

_STUB = """
import json, socket, sys, uvicorn, uvloop

SANDBOX = {"sandboxID": "a", "templateID": "b", "clientID": "c", "envdVersion": "0.6.4"}
ANSWERS = {
    "/v2/sandboxes": (201, json.dumps(SANDBOX).encode()),
    "/execute": (200, b'{"type": "result", "is_main_result": true, "text": "42"}'),
}

async def app(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    status, body = ANSWERS.get(scope["path"], (204, b""))
    await send({"type": "http.response.start", "status": status})
    await send({"type": "http.response.body", "body": body})

config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, timeout_keep_alive=330)
uvloop.run(uvicorn.Server(config).serve(sockets=[socket.socket(fileno=int(sys.argv[1]))]))
"""


def e2b(harness: Harness) -> None:
    """Measures a create and a first cell through E2B's SDK, against a stub."""
    if not peers.has(harness, "e2b_code_interpreter"):
        return
    from e2b_code_interpreter import Sandbox

    def first_cell_ms(address: str) -> float:
        url = f"http://{address}"
        create = partial(Sandbox.create, api_url=url, sandbox_url=url, api_key=token, domain="localhost")
        daemon.settle(IDLE_S)
        with ExitStack() as made:
            return timed_ms(lambda: made.enter_context(create()).run_code(CELL).text, ANSWER)

    os.environ.pop("E2B_DEBUG", None)
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "*"
    with peers.server(_STUB) as stub, harness.daemon(ready=2, server={"listen": "127.0.0.1:0"}) as daemon:
        token = peers.output_of(*VMPOOL, "token", "create", os.urandom(4).hex(), env=daemon.env).strip()
        measures = {
            "Create + first cell, through E2B's SDK": partial(
                first_cell_ms, daemon.client.status()["listen"]
            ),
            "the same calls to a stub that answers at once": partial(first_cell_ms, stub),
        }
        # The first call also loads the SDK's parts and opens its connections.
        for measure in measures.values():
            measure()
        ours, baseline = harness.sample_in_turn(harness.size(50, 1), measures)
    harness.results.figures.append(Figure(ours, baseline, [Goal("at most", 2)]))
