"""Builds the guest kernel from Debian's source, with the options in `kernel-config/`."""

import itertools
import mmap
import os
import platform
import re
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.host.programs import require_programs
from vmpool.images.cache import Artifact, Progress, content_key, recipe_dir
from vmpool.images.tools import debian_tree, run_tool

KERNEL = "kernel"
SYMBOLS = "System.map"
_SOURCE = "linux-source-6.12"
_ARCHITECTURES = {"x86_64": "x86", "aarch64": "arm64"}
_TARGETS = {"x86_64": "vmlinux", "aarch64": "arch/arm64/boot/Image"}
_OPTION = re.compile(r"^(?:(CONFIG_\w+)=(.*)|# (CONFIG_\w+) is not set)$", re.MULTILINE)
_ERRATUM_OFF = re.compile(r"^# CONFIG_\w*ERRATUM\w* is not set\n", re.MULTILINE)
_ABOUT_OBJECTS = 1750


def parse_options(text: str) -> dict[str, str]:
    """Parses a kernel configuration. An option that is not set has the value `n`."""
    return {on or off: value or "n" for on, value, off in _OPTION.findall(text)}


def wanted_options(machine: str, docker: bool = False) -> dict[str, str]:
    """Returns the options that `kernel-config/` sets for an architecture."""
    names = ["common", "hardening", machine]
    if docker:
        names.append("docker")
    files = (recipe_dir("kernel-config") / f"{name}.config" for name in names)
    return parse_options("\n".join(file.read_text() for file in files))


def _as_text(options: dict[str, str]) -> str:
    return "".join(f"{name}={value}\n" for name, value in sorted(options.items()))


@cache
def guest_kernel(docker: bool = False) -> Artifact:
    """Returns the cache's entry for this host's guest kernel."""
    key = content_key([_SOURCE, _as_text(wanted_options(platform.machine(), docker))])
    if docker:
        return Artifact("docker-kernel", key, "guest kernel for Docker", needs_mib=2500)
    return Artifact("kernel", key, "guest kernel", needs_mib=2500)


def find_kernel(config: Config, docker: bool = False) -> Path:
    """Returns the configured kernel, or else the one in the cache."""
    if not (own := config.firecracker.kernel):
        return guest_kernel(docker).require() / KERNEL
    if not os.path.isfile(own):
        raise HostError(
            f"firecracker.kernel is {own}, which is not a file. Correct the path, or remove the key."
        )
    return Path(own).resolve()


def version_of(kernel: Path) -> str:
    """Reads the version out of a kernel's image, or returns `unknown`."""
    with (
        suppress(OSError, ValueError),
        kernel.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
    ):
        if match := re.search(rb"Linux version ([0-9][!-~]{0,63}) ", image):
            return match[1].decode()
    return "unknown"


def check_options(wanted: dict[str, str], config_text: str) -> None:
    """Raises if a wanted option was lost.

    Kconfig silently drops an option whose dependencies are off, and a lost defence would not show.
    """
    actual = parse_options(config_text)
    lost = [f"{name}={value}" for name, value in wanted.items() if actual.get(name, "n") != value]
    if lost:
        raise HostError(f"The kernel's configuration lost {', '.join(lost)}. Correct kernel-config/.")


def unpack_source(scratch: Path, mirror: str | None, progress: Progress) -> Path:
    """Downloads the kernel's source into `scratch`, and returns its directory."""
    debian_tree(scratch / "debian", [_SOURCE], "extract", mirror, progress)
    progress.tick("unpacking the source")
    run_tool("tar", "-C", scratch, "-xf", scratch / f"debian/usr/src/{_SOURCE}.tar.xz")
    return scratch / _SOURCE


def _make_command(source: Path, objects: Path, machine: str) -> list[str]:
    command = ["make", "-C", str(source), f"O={objects.absolute()}", f"ARCH={_ARCHITECTURES[machine]}"]
    if machine != platform.machine():
        command.append(f"CROSS_COMPILE={machine}-linux-gnu-")
    # Without these, /proc/version would tell every guest who built it and where.
    return [*command, "KBUILD_BUILD_USER=vmpool", "KBUILD_BUILD_HOST=vmpool"]


def configure_kernel(source: Path, objects: Path, machine: str, docker: bool = False) -> Path:
    """Writes a kernel's full configuration into the directory `objects`, and returns the file.

    Some options depend on the compiler, so another machine's kernel needs its cross compiler.
    """
    make = _make_command(source, objects, machine)
    config = objects / ".config"
    run_tool(*make, "tinyconfig")
    # Errata go back to their defaults. A list of them would miss those that stable releases add.
    smallest = _ERRATUM_OFF.sub("", config.read_text())
    config.write_text(smallest + _as_text(wanted_options(machine, docker)))
    run_tool(*make, "olddefconfig")
    return config


def build_kernel(mirror: str | None, progress: Progress, docker: bool = False) -> None:
    """Builds this machine's guest kernel into the cache, unless it is there."""

    def build(output: Path, scratch: Path) -> None:
        require_programs("mmdebstrap", "make", "gcc", "flex", "bison", "bc", "xz", "/usr/include/gelf.h")
        machine = platform.machine()
        source = unpack_source(scratch, mirror, progress)
        objects = scratch / "objects"
        config = configure_kernel(source, objects, machine, docker)
        check_options(wanted_options(machine, docker), config.read_text())
        lines = itertools.count(1)
        target = _TARGETS[machine]
        run_tool(
            *_make_command(source, objects, machine),
            f"-j{len(os.sched_getaffinity(0))}",
            Path(target).name,
            on_line=lambda _: progress.tick(f"compiling, step {next(lines)} of about {_ABOUT_OBJECTS}"),
        )
        shutil.copyfile(objects / target, output / KERNEL)
        shutil.copyfile(config, output / "config")
        # The kernel holds no symbols, so a panic prints bare addresses.
        shutil.copyfile(objects / SYMBOLS, output / SYMBOLS)

    guest_kernel(docker).ensure(progress, build)
