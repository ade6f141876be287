"""Checks that an ordinary user may make the namespaces in which their daemon runs gVisor."""

import subprocess
from contextlib import suppress
from pathlib import Path

from vmpool import deadlines
from vmpool.errors import HostError
from vmpool.host.programs import find_program
from vmpool.text import printable

# Each sysctl, with the value that forbids them and one that allows them. The first is Ubuntu's, since 23.10.
_SWITCHES = (
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "15000"),
)
_USE_ROOTS_DAEMON = "Use root's daemon, from `sudo vmpool service install`"


def require_user_namespaces() -> None:
    """Tries one, because an AppArmor profile may allow what the host's default forbids."""
    trial = [find_program("unshare"), "--map-root-user", "--mount", find_program("true")]
    done = subprocess.run(
        trial, stdin=subprocess.DEVNULL, capture_output=True, timeout=deadlines.RUNTIME_CALL_S
    )
    if done.returncode:
        raise HostError(explain_refusal(printable(done.stderr.strip(), 200)))


def explain_refusal(said: str, sysctls: Path = Path("/proc/sys")) -> str:
    """Words the cause and the remedy. `said` is what `unshare` printed."""
    need = "A daemon without root needs user namespaces"
    for name, forbidding, allowing in _SWITCHES:
        with suppress(OSError):
            if (sysctls / name.replace(".", "/")).read_text().strip() == forbidding:
                return (
                    f"{need}, which {name}={forbidding} forbids. "
                    f"{_USE_ROOTS_DAEMON}, or allow them for every user with `sudo sysctl {name}={allowing}`."
                )
    return f"{need}, and this user cannot make one ({said}). {_USE_ROOTS_DAEMON}, or allow them on this host."
