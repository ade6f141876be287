"""Chooses a pool's runtime, and says why."""

import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vmpool import paths
from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.host.kvm import kvm_problem
from vmpool.host.process import boot_id
from vmpool.images.cache import Progress
from vmpool.runtimes.firecracker.runtime import Firecracker
from vmpool.runtimes.gvisor.runtime import Gvisor
from vmpool.runtimes.interface import Runtime

RUNTIMES: dict[str, type[Firecracker] | type[Gvisor]] = {"firecracker": Firecracker, "gvisor": Gvisor}


@dataclass(frozen=True)
class Choice:
    name: str
    why: str
    may_fall_back: bool = False

    def install(self, config: Config, progress: Progress) -> None:
        RUNTIMES[self.name].install(config, progress)

    def open(self, config: Config) -> Runtime:
        """Blocks, and raises if anything that the runtime needs is missing."""
        return RUNTIMES[self.name](config)


def _verdict_file() -> Path:
    return Path(paths.state_dir(), "failed-boot")


def remember_failed_boot(problem: str) -> None:
    """A doomed boot takes many seconds, so `auto` tries once for each boot of the host."""
    _verdict_file().write_text(f"{boot_id()} {problem}")


def forget_failed_boot() -> None:
    _verdict_file().unlink(missing_ok=True)


def _failed_boot() -> str | None:
    with suppress(OSError):
        boot, _, problem = _verdict_file().read_text().partition(" ")
        if boot == boot_id():
            return f"a trial guest did not boot under KVM ({problem})"
    return None


def choose_runtime(wanted: str) -> Choice:
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise HostError("Sandboxes need Linux on x86_64 or aarch64. Run the daemon on such a host.")
    if wanted == "auto":
        if problem := kvm_problem() or _failed_boot():
            return Choice("gvisor", problem)
        return Choice("firecracker", "this host has KVM", may_fall_back=True)
    if wanted == "firecracker" and (problem := kvm_problem()):
        raise HostError(
            f"The pool asks for Firecracker, but {problem}. "
            'Use a host with working KVM, or set runtime = "gvisor" or "auto".'
        )
    return Choice(wanted, "the configuration names it")
