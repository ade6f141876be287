"""Chooses a pool's runtime, and says why."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vmpool import paths
from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.host import cgroups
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

    def install(self, config: Config, progress: Progress, containers: bool) -> None:
        RUNTIMES[self.name].install(config, progress, containers)

    def open(self, config: Config, containers: bool) -> Runtime:
        """Blocks, and raises if anything that the runtime needs is missing."""
        runtime = RUNTIMES[self.name](RUNTIMES[self.name].find(config, containers))
        if minimum := older_than_minimum(config, self.name, runtime.version):
            raise HostError(
                f"{self.name} is version {runtime.version}, below {self.name}.min_version ({minimum}). "
                "Upgrade it, or lower that key."
            )
        return runtime


def _version_numbers(text: str) -> list[int]:
    """gVisor's versions are dates, behind a prefix that differs from one packager to the next."""
    numbers = re.findall(r"[0-9]+", text)
    first = next((index for index, number in enumerate(numbers) if len(number) == 8), 0)
    return [int(number) for number in numbers[first:]]


def older_than_minimum(config: Config, name: str, version: str) -> str | None:
    """Gives the operator's minimum, if the version is below it."""
    minimum: str | None = getattr(config, name).min_version
    return minimum if minimum and _version_numbers(version) < _version_numbers(minimum) else None


def require_limits(config: Config) -> None:
    if not config.gvisor.without_limits:
        cgroups.parents()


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
    unfit = "the daemon is not root, as the jailer must be" if os.geteuid() else None
    if wanted == "auto":
        if problem := unfit or kvm_problem() or _failed_boot():
            return Choice("gvisor", problem)
        return Choice("firecracker", "this host has KVM", may_fall_back=True)
    if wanted == "firecracker" and (problem := unfit or kvm_problem()):
        raise HostError(
            f"The pool asks for Firecracker, but {problem}. "
            'Use a host with working KVM, or set runtime = "gvisor" or "auto".'
        )
    return Choice(wanted, "the configuration names it")
