"""Runs the host's build programs."""

import os
import subprocess
from collections import deque
from collections.abc import Callable
from pathlib import Path

from vmpool.errors import HostError, disk_full
from vmpool.host.programs import SEARCH_PATH, find_program, require_programs
from vmpool.images.cache import Progress
from vmpool.text import printable

SUITE = "trixie"
_SET_UP_AGAIN = "Correct the cause and run `vmpool setup` again"


def run_tool(
    *argv: str | Path, on_line: Callable[[str], None] | None = None, remedy: str = _SET_UP_AGAIN
) -> None:
    """Runs a program that leaves no process or mount behind, however this process ends."""
    require_programs("setpriv", "unshare")
    confine = ["setpriv", "--pdeathsig=KILL", "unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]
    last_lines: deque[str] = deque(maxlen=12)
    with subprocess.Popen(
        [*confine, *argv],
        executable=find_program("setpriv"),
        env={**os.environ, "PATH": SEARCH_PATH, "LC_ALL": "C.UTF-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        assert process.stdout
        try:
            for raw in process.stdout:
                last_lines.append(printable(raw.rstrip(), 200))
                if on_line:
                    on_line(last_lines[-1])
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        failure = f"{Path(argv[0]).name} failed"
        if any("No space left on device" in line for line in last_lines):
            raise disk_full(failure, "")
        output = "".join(f"\n  {line}" for line in last_lines)
        raise HostError(f"{failure}. {remedy}. It ended with:{output}")


def debian_tree(
    tree: Path, packages: list[str], variant: str, mirror: str | None, progress: Progress, suite: str = SUITE
) -> None:
    """Fills `tree` with signed Debian packages: installed, or with the variant `extract` only unpacked."""
    require_programs("mmdebstrap")
    run_tool(
        "mmdebstrap",
        "--verbose",
        "--mode=root",
        f"--variant={variant}",
        f"--include={','.join(packages)}",
        "--",
        suite,
        tree,
        *([mirror] if mirror else []),
        on_line=progress.tick,
    )
