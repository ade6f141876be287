"""Runs the host's build programs."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from vmpool.errors import BadRequest, HostError, disk_full
from vmpool.host.programs import SEARCH_PATH, find_program, require_programs
from vmpool.images.cache import Progress
from vmpool.text import printable

SUITE = "trixie"
_SET_UP_AGAIN = "Correct the cause and run `vmpool setup` again"
_DEBIAN_KEYS = Path(__file__).with_name("debian_keys")
_HOST_KEYS = Path("/etc/apt/trusted.gpg.d")
_SOURCES_HOOK = Path(__file__).with_name("apt_sources.sh")
_CONFINE = Path(__file__).with_name("confine.sh")
_WARNING_PREFIX = "vmpool: "


def tied_to_this_process(argv: Sequence[str | Path]) -> list[str | Path]:
    """Returns a command line whose processes and mounts all end with the calling thread."""
    require_programs("setpriv", "unshare")
    namespaces = ("--mount", "--pid", "--kill-child", "--mount-proc")
    return [find_program("setpriv"), "--pdeathsig=KILL", find_program("unshare"), *namespaces, *argv]


def run_tool(
    *argv: str | Path,
    on_line: Callable[[str], None] | None = None,
    remedy: str = _SET_UP_AGAIN,
    wrapper: Sequence[str | Path] = (),
) -> None:
    """Runs a program that leaves no process or mount behind, however this process ends."""
    last_lines: deque[str] = deque(maxlen=12)
    with subprocess.Popen(
        tied_to_this_process([*wrapper, *argv]),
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


def confinement(
    empty: Path, most_file_bytes: int, writable: Sequence[Path], readable: Sequence[Path]
) -> list[str | Path]:
    """Returns the `wrapper` that hides all of the host's files but its programs and these paths.

    `empty` is a directory on which to mount the new root.
    """
    binds = [*(f"rw:{path}" for path in writable), *(f"ro:{path}" for path in readable)]
    return [find_program("unshare"), "--ipc", "sh", _CONFINE, empty, str(most_file_bytes), *binds, "--"]


def run_confined(
    *argv: str | Path, directory: Path, most_file_bytes: int, remedy: str, readable: Sequence[Path] = ()
) -> None:
    """Runs a program on untrusted files. It has no network, and can write only to `directory`."""
    program = Path(find_program(str(argv[0]))).resolve()
    with tempfile.TemporaryDirectory(dir=directory.parent) as empty:
        wrapper = confinement(Path(empty), most_file_bytes, [directory], [program, *readable])
        run_tool(program, *argv[1:], remedy=remedy, wrapper=["unshare", "--net", *wrapper])


def plain_output(path: Path, is_kind: Callable[[int], bool]) -> Path:
    """Returns what a confined program made, unless that is a link or a device, which would lead out.

    `is_kind` is a test of `stat`'s, such as `S_ISDIR`.
    """
    if not is_kind(path.lstat().st_mode):
        raise BadRequest("The image's root is no directory, or a tool that read it was subverted.")
    return path


def debian_tree(
    tree: Path, packages: list[str], variant: str, mirror: str | None, progress: Progress, suite: str = SUITE
) -> None:
    """Fills `tree` with signed Debian packages: installed, or with the variant `extract` only unpacked."""

    def on_line(line: str) -> None:
        if line.startswith(_WARNING_PREFIX):
            progress.say(f"warning: {line.removeprefix(_WARNING_PREFIX)}")
        else:
            progress.tick(line)

    require_programs("mmdebstrap")
    with _trusted_keys() as keys:
        run_tool(
            "mmdebstrap",
            "--verbose",
            "--mode=root",
            f"--variant={variant}",
            f"--include={','.join(packages)}",
            f"--keyring={keys}",
            *_source_arguments(suite, tree, mirror),
            on_line=on_line,
        )


def _source_arguments(suite: str, tree: Path, mirror: str | None) -> list[str | Path]:
    if mirror and (os.path.isfile(mirror) or mirror.startswith("deb ")):
        return ["--", suite, tree, mirror]
    # Given a URL, mmdebstrap would leave out the security archive. So the hook puts it into the default list.
    hook = f'sh {shlex.quote(str(_SOURCES_HOOK))} "$1" {shlex.quote(mirror or "")}'
    return [f"--setup-hook={hook}", "--", suite, tree]


@contextmanager
def _trusted_keys() -> Iterator[str]:
    """Gives a directory of Debian's archive keys, and of the host's, since a mirror may have its own."""
    with tempfile.TemporaryDirectory() as directory:
        # apt checks signatures as another user.
        os.chmod(directory, 0o755)
        # The host's copy of a key may be newer, so it replaces vmpool's.
        for key in (*_DEBIAN_KEYS.glob("*.asc"), *_HOST_KEYS.glob("*")):
            if key.is_file():
                os.chmod(shutil.copy(key, directory), 0o644)
        yield directory
