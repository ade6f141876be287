"""Chooses a pool's runtime, and says why."""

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
        return runtime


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
