"""Finds the host's programs, and names the package for one that is missing."""

import os
import shutil
import subprocess
from pathlib import Path

from vmpool import deadlines
from vmpool.errors import HostError
from vmpool.host.packages import how_to_get
from vmpool.text import printable

# An MCP client or `sudo` may start vmpool with a PATH that lacks the system directories.
SEARCH_PATH = os.environ.get("PATH", "") + ":/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SEARCH_PATH = SEARCH_PATH.lstrip(":")


def require_programs(*names: str) -> None:
    """Checks for programs, and for files given by an absolute path."""
    missing = [
        name
        for name in names
        if not (os.path.exists(name) if os.path.isabs(name) else shutil.which(name, path=SEARCH_PATH))
    ]
    if missing:
        raise HostError(f"This host lacks {', '.join(missing)}. {how_to_get(missing)}")


def find_program(name: str) -> str:
    """Returns a program's path, or raises an error that says how to install it."""
    require_programs(name)
    return str(shutil.which(name, path=SEARCH_PATH))


def require_root(doing: str) -> None:
    """Raises unless this process is root. `doing` begins the message."""
    if os.geteuid() != 0:
        raise HostError(f"{doing} needs root, for cgroups, mounts and namespaces. Run it with sudo.")


def output_of(program: Path, argument: str) -> str:
    """Runs a program, and returns all that it prints, whether it succeeds or not."""
    try:
        done = subprocess.run(
            [program, argument],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=deadlines.RUNTIME_CALL_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"{program} does not run on this host ({error}). Replace it.") from None
    return (done.stdout + done.stderr).decode(errors="replace")


def version_text(program: Path) -> str:
    """Returns the first line of `program --version`."""
    return printable(output_of(program, "--version").strip().partition("\n")[0], 100)
