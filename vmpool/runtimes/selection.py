"""Chooses a pool's runtime, and says why."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vmpool import paths
from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.host import cgroups
from vmpool.host.process import boot_id
from vmpool.images.cache import Progress
from vmpool.runtimes.firecracker.runtime import Firecracker
from vmpool.runtimes.gvisor.runtime import Gvisor
from vmpool.runtimes.interface import Runtime
from vmpool.text import printable

RUNTIMES: dict[str, type[Runtime]] = {"firecracker": Firecracker, "gvisor": Gvisor}
_WORKED = "firecracker-works"


@dataclass(frozen=True)
class Choice:
    """Names the runtime that a pool gets, with the reason."""

    name: str
    why: str
    may_fall_back: bool = False

    def install(self, config: Config, progress: Progress, containers: bool) -> None:
        """Gets whatever the runtime needs and the host lacks."""
        RUNTIMES[self.name].install(config, progress, containers)

    def open(self, config: Config, containers: bool) -> Runtime:
        """Opens the installed version, and raises if anything that it needs is missing. Blocks."""
        runtime_type = RUNTIMES[self.name]
        runtime = runtime_type(runtime_type.find(config, containers))
        if minimum := runtime.unmet_minimum(config, runtime.version):
            raise HostError(
                f"{self.name} is version {runtime.version}, below {self.name}.min_version ({minimum}). "
                "Upgrade it, or lower that key."
            )
        check_is_patched(config, runtime)
        return runtime


def must_be_patched(config: Config) -> bool:
    """Tells whether this daemon serves other people, and its operator has accepted no known holes."""
    serves_others = os.environ.get("VMPOOL_DEPLOYMENT") or config.server.listens_beyond_loopback
    return bool(serves_others) and not config.server.accept_known_holes


def check_is_patched(config: Config, runtime: Runtime) -> None:
    """Raises if the runtime has known holes, and this daemon must not run on one that has."""
    if runtime.warning and must_be_patched(config):
        raise HostError(
            "The service, the container image and a listener beyond loopback refuse a runtime with known "
            f"holes. {runtime.warning} To accept it, set server.accept_known_holes = true; a first "
            "`vmpool service install` takes --accept-known-holes."
        )


def runtime_named(name: str) -> type[Runtime]:
    """Looks up a name from the configuration."""
    if name not in RUNTIMES:
        raise HostError(
            f"There is no runtime `{printable(name, 40)}`. Use one of: auto, {', '.join(RUNTIMES)}."
        )
    return RUNTIMES[name]


def require_limits(config: Config) -> None:
    """Raises unless cgroups are available, or the operator has chosen to do without them."""
    if not config.gvisor.without_limits:
        cgroups.parents()


def _verdict_file() -> Path:
    return Path(paths.state_dir(), "failed-boot")


def remember_failed_boot(problem: str) -> None:
    """Records that no guest booted. That takes many seconds, so `auto` tries once for each host boot."""
    _verdict_file().write_text(f"{boot_id()} {problem}")


def forget_failed_boot() -> None:
    """Lets `auto` try Firecracker again."""
    _verdict_file().unlink(missing_ok=True)


def remember_that_it_works(runtime: str) -> None:
    """Records that a runtime has run a guest here. Once Firecracker has, `auto` never steps down."""
    if runtime == Firecracker.name:
        Path(paths.state_dir(), _WORKED).touch()


def _firecracker_has_worked() -> bool:
    state_dir = Path(paths.state_dir())
    snapshots = state_dir.glob(f"snapshots/{Firecracker.name}-*")
    return (state_dir / _WORKED).exists() or any(not path.suffix for path in snapshots)


def _failed_boot() -> str | None:
    with suppress(OSError):
        boot, _, problem = _verdict_file().read_text().partition(" ")
        if boot == boot_id():
            return f"a trial guest did not boot under KVM ({problem})"
    return None


def choose_runtime(wanted: str) -> Choice:
    """Resolves a pool's `runtime` key. Only `auto` ever falls back."""
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise HostError("Sandboxes need Linux on x86_64 or aarch64. Run the daemon on such a host.")
    if wanted == "auto" and _firecracker_has_worked():
        if problem := Firecracker.host_problem():
            raise HostError(
                f"Firecracker has worked on this host, but now {problem}. Mend that, or step down with "
                'runtime = "gvisor".'
            )
        return Choice(Firecracker.name, "it has worked on this host")
    if wanted == "auto":
        if problem := Firecracker.host_problem() or _failed_boot():
            return Choice(Gvisor.name, problem)
        return Choice(Firecracker.name, "this host has KVM", may_fall_back=True)
    if problem := runtime_named(wanted).host_problem():
        raise HostError(
            f"The pool asks for {wanted.capitalize()}, but {problem}. "
            'Use another host, or set runtime = "auto".'
        )
    return Choice(wanted, "the configuration names it")
