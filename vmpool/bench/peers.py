"""Runs the baselines that are other programs. Those of the extra `peers` are left out if missing."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from vmpool.bench.figures import Series, timed_ms
from vmpool.bench.harness import ANSWER, CELL, Daemon, Harness
from vmpool.daemon.private import running
from vmpool.errors import HostError
from vmpool.runtimes.gvisor.release import find_runsc

PLAIN_MCP_SERVER = """
import socket, sys, uvicorn, uvloop
from mcp.server import MCPServer

server = MCPServer("plain", log_level=None)

@server.tool(structured_output=False)
async def run_code(code: str) -> str:
    return "42"

config = uvicorn.Config(server.streamable_http_app(), log_config=None, access_log=False)
uvloop.run(uvicorn.Server(config).serve(sockets=[socket.socket(fileno=int(sys.argv[1]))]))
"""


def has(harness: Harness, *modules: str) -> bool:
    """Tells whether the modules are installed, and notes in the results if not."""
    if missing := [module for module in modules if not find_spec(module)]:
        harness.results.skipped.append(f"A baseline needs {', '.join(missing)}: install `vmpool[peers]`.")
    return not missing


def has_runsc(harness: Harness) -> bool:
    """Tells whether runsc is installed, and notes in the results if not."""
    try:
        find_runsc(harness.config)
    except HostError:
        harness.results.skipped.append('A baseline needs runsc: run `vmpool setup` with runtime = "gvisor".')
        return False
    return True


def output_of(*argv: str, env: dict[str, str] | None = None) -> str:
    """Runs a program, and returns its stdout."""
    return subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout


def host_python() -> str:
    """Returns the path of the system's own Python."""
    return "/usr/bin/python3" if os.path.exists("/usr/bin/python3") else os.path.realpath(sys.executable)


def host_python_ms(daemon: Daemon) -> float:
    """Times the system's own Python at its best: on a quiet host, and straight after other runs."""
    daemon.settle()
    return [timed_ms(lambda: output_of(host_python(), "-c", "print(1)"), "1\n") for _ in range(3)][-1]


def gvisor_package_ms(harness: Harness) -> float:
    """Times a create and an exec with the `gvisor` package."""
    import gvisor

    os.environ["RUNSC_PATH"] = str(find_runsc(harness.config))
    with ExitStack() as made:
        directory = made.enter_context(TemporaryDirectory(prefix="vmpool-bench-"))
        made.callback(_unmount_null_netns, Path(directory, "state"))

        def run() -> object:
            return made.enter_context(gvisor.Sandbox(runtime_dir=directory)).exec("echo", ANSWER)[0]

        return timed_ms(run, f"{ANSWER}\n")


def _unmount_null_netns(runsc_root: Path) -> None:
    """Removes the mount that a current runsc leaves behind, which the package does not."""
    if os.path.ismount(mount := runsc_root / "null-netns"):
        subprocess.run(["umount", mount], check=True)


def jupyter_kernel(harness: Harness, count: int) -> Series:
    """Samples a cell in a local Jupyter kernel."""
    from jupyter_client.manager import run_kernel

    with run_kernel(stderr=subprocess.DEVNULL) as kernel:

        def run() -> object:
            kernel.execute(CELL)
            value = None
            while (content := kernel.get_iopub_msg(timeout=30)["content"]).get(
                "execution_state"
            ) != "idle" or not value:
                value = content.get("data", {}).get("text/plain", value)
            kernel.get_shell_msg(timeout=30)
            return value

        return harness.sample("a local Jupyter kernel", count, lambda: timed_ms(run, ANSWER))


@contextmanager
def server(program: str) -> Iterator[str]:
    """Runs Python that takes a listener's descriptor as its argument, and gives the address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        with running([sys.executable, "-c", program, str(fd)], pass_fds=[fd]):
            yield f"127.0.0.1:{listener.getsockname()[1]}"
