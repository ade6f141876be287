"""Times the kinds of work that MCP users send, in a fresh sandbox and in a fresh Python on the host."""

import sys
from functools import partial

from vmpool.bench import peers
from vmpool.bench.figures import timed_ms
from vmpool.bench.harness import Harness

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
