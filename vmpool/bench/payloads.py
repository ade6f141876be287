"""Times the kinds of work that MCP users send, in a fresh sandbox and in a fresh Python on the host."""

import sys
from functools import partial

from vmpool.bench import peers
from vmpool.bench.figures import Figure, Goal, timed_ms
from vmpool.bench.harness import Harness
from vmpool.daemon.private import VMPOOL

_PANDAS = """
import pandas as pd
table = pd.DataFrame({"n": range(200_000)})
print(table.groupby(table.n % 100).n.sum().max())
"""
_PLOT = """
import io, matplotlib.pyplot as plt
plt.plot([n * n for n in range(100)])
plt.savefig(png := io.BytesIO())
plt.close()
print(png.getvalue()[1:4].decode())
"""
_FILES = """
import pathlib, tempfile
with tempfile.TemporaryDirectory() as directory:
    for n in range(1000):
        pathlib.Path(directory, str(n)).write_text(str(n))
    print(sum(int(path.read_text()) for path in pathlib.Path(directory).iterdir()))
"""
PANDAS_JOB = (_PANDAS, "200098000\n")
_PAYLOADS = {
    "A pandas job": PANDAS_JOB,
    "A plot": (_PLOT, "PNG\n"),
    "A compute loop": ("print(sum(n * n % 7 for n in range(3_000_000)))", "5999999\n"),
    "1,000 small files": (_FILES, "499500\n"),
}
_TEMPLATES = ("python", "data")


def payloads(harness: Harness) -> None:
    """Times each payload on each template, and on the host if it has the libraries."""
    count, on_host = harness.size(10, 1), peers.has(harness, "pandas", "matplotlib")

    def sandbox_ms(code: str, printed: str, template: str) -> float:
        daemon.settle()
        return timed_ms(lambda: daemon.client.run_code(code, pool=template).stdout, printed)

    def host_ms(code: str, printed: str) -> float:
        daemon.settle()
        return timed_ms(lambda: peers.output_of(sys.executable, "-c", code), printed)

    with harness.daemon(ready=1, pools={name: {"template": name} for name in _TEMPLATES}) as daemon:
        for name, payload in list(_PAYLOADS.items())[: harness.size(None, 1)]:
            measures = {
                f"template `{template}`": partial(sandbox_ms, *payload, template) for template in _TEMPLATES
            }
            if on_host:
                measures["host"] = partial(host_ms, *payload)
            harness.progress.say(f"{name}:")
            harness.results.payloads[name] = harness.sample_in_turn(count, measures)


def first_pandas_cell(harness: Harness) -> None:
    """Times the pandas job as a model's first call through `vmpool mcp`, with a default pool."""
    from anyio.from_thread import start_blocking_portal
    from mcp import Client, StdioServerParameters

    code, printed = PANDAS_JOB

    def model_ms() -> float:
        server = StdioServerParameters(command=VMPOOL[0], args=[*VMPOOL[1:], "mcp"], env=daemon.env)
        with portal.wrap_async_context_manager(Client(server)) as client:

            def first_call() -> str:
                result = portal.call(client.call_tool, "run_code", {"code": code})
                return str(getattr(result.content[0], "text", "")).strip()

            portal.call(client.list_tools)
            # A model takes longer than this to write its cell.
            daemon.settle(harness.size(1, 0))
            return timed_ms(first_call, printed.strip())

    def host_ms() -> float:
        daemon.settle()
        return timed_ms(lambda: peers.output_of(sys.executable, "-c", code), printed)

    measures = {"The pandas job, as a first call through `vmpool mcp`": model_ms}
    if peers.has(harness, "pandas"):
        measures["the same in a fresh Python on the host"] = host_ms
    with harness.daemon(ready=2) as daemon, start_blocking_portal() as portal:
        ours, *host = harness.sample_in_turn(harness.size(15, 1), measures)
    figure = Figure(ours, host[0], [Goal("at most", 0.25)]) if host else Figure(ours, None)
    harness.results.figures.append(figure)
