"""Builds the agent image and the templates from the recipes in `rootfs/`."""

import platform
import shutil
import sys
from functools import cache
from pathlib import Path

import guest_agent
from guest_agent.layout import AGENT_PYTHON, APP_DIR, TUNNEL_FIFOS
from vmpool.errors import HostError
from vmpool.host.programs import require_programs
from vmpool.images.cache import Artifact, Progress, content_key, recipe_dir
from vmpool.images.tools import SUITE, debian_tree, run_tool

PACK = ("mkfs.erofs", "--quiet", "-E", "noinline_data")
"""gVisor cannot map file data that is stored inline."""
IMAGE = "image.erofs"
TREE = "tree"
_BORROWED_IMAGES = {"data": "python"}
"""These templates differ from another only in their warm-up."""
_TEMPLATE_PYTHON = "3.13"
"""That of Debian's `SUITE`."""
_AGENT_SOURCE = Path(guest_agent.__file__).parent


def _recipe(name: str) -> Path:
    return recipe_dir("rootfs") / name


def _recipe_key(name: str) -> str:
    files = (_recipe(name) / file for file in ("packages", "build", "wheels"))
    return content_key([SUITE, *(file.read_bytes() for file in files if file.exists())])


def _agent_files() -> list[Path]:
    found = (path for path in _AGENT_SOURCE.rglob("*") if path.suffix in (".py", ".js"))
    return sorted(path.relative_to(_AGENT_SOURCE) for path in found)


def _agent_python() -> Artifact:
    return Artifact("agent-python", _recipe_key("agent"), "agent's Python", needs_mib=400)


@cache
def agent_image() -> Artifact:
    """Holds the agent both as a tree, which gVisor binds, and as an image, which Firecracker boots."""
    sources = [part for file in _agent_files() for part in (str(file), (_AGENT_SOURCE / file).read_bytes())]
    return Artifact("agent", content_key([_agent_python().key, *sources]), "agent image", needs_mib=100)


@cache
def template_image(name: str) -> Artifact:
    """Returns the cache's entry for a built-in template."""
    name = _BORROWED_IMAGES.get(name, name)
    return Artifact(f"template-{name}", _recipe_key(name), f"template `{name}`", needs_mib=4000)


def agent_parts() -> list[Artifact]:
    """Returns the cache's entries for the agent's Python and its image."""
    return [_agent_python(), agent_image()]


def _follow_recipe(name: str, output: Path, scratch: Path, mirror: str | None, progress: Progress) -> None:
    lines = (_recipe(name) / "packages").read_text().splitlines()
    packages = [word for line in lines for word in line.partition("#")[0].split()]
    debian_tree(
        scratch / "debian", [name for name in packages if "/" not in name], "essential", mirror, progress
    )
    for package, suite in (name.split("/") for name in packages if "/" in name):
        debian_tree(scratch / suite, [package], "extract", mirror, progress, suite)
    if (wheels := _recipe(name) / "wheels").exists():
        _download_wheels(wheels, scratch / "wheels", progress)
    run_tool("sh", _recipe(name) / "build", scratch / "debian", output, on_line=progress.tick)


def _download_wheels(requirements: Path, directory: Path, progress: Progress) -> None:
    """Downloads with the host's pip, which knows the operator's index and proxy."""
    directory.mkdir()
    target = (f"--python-version={_TEMPLATE_PYTHON}", f"--platform=manylinux_2_28_{platform.machine()}")
    options = ("--require-hashes", "--no-deps", "--only-binary=:all:", "--retries=1", *target)
    try:
        run_tool(
            *(sys.executable, "-m", "pip", "download", *options, "-r", requirements, "-d", directory),
            on_line=progress.tick,
            remedy="Give pip an index, and run `vmpool setup --refresh`",
        )
    except HostError as error:
        # A host may reach a Debian mirror and nothing else.
        progress.say(f"warning: this build lacks the libraries in {requirements}. {error}")


def pack(tree: Path, image: Path) -> None:
    """Packs a directory into an EROFS image."""
    run_tool(*PACK, image, tree)


def build_template(name: str, mirror: str | None, progress: Progress) -> None:
    """Builds a built-in template into the cache, unless it is there."""

    def build(output: Path, scratch: Path) -> None:
        require_programs("mmdebstrap", "mkfs.erofs")
        _follow_recipe(_BORROWED_IMAGES.get(name, name), scratch / TREE, scratch, mirror, progress)
        progress.tick("packing the image")
        pack(scratch / TREE, output / IMAGE)

    template_image(name).ensure(progress, build)


def build_agent(mirror: str | None, progress: Progress) -> None:
    """Builds the agent image into the cache, unless it is there."""

    def build_python(output: Path, scratch: Path) -> None:
        _follow_recipe("agent", output / TREE, scratch, mirror, progress)

    def build(output: Path, scratch: Path) -> None:
        # A host without mmdebstrap can still build the agent, on a Python that came in a bundle.
        builders = [] if _agent_python().path.exists() else ["mmdebstrap"]
        require_programs(*builders, "mkfs.erofs")
        tree = output / TREE
        run_tool("cp", "-al", _agent_python().ensure(progress, build_python) / TREE, tree)
        for file in _agent_files():
            target = tree / "app" / "guest_agent" / file
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(_AGENT_SOURCE / file, target)
        (tree / "tunnel").mkdir()
        for name in TUNNEL_FIFOS:
            (tree / "tunnel" / name).touch()
        (tree / "bin").mkdir()
        sudo = tree / "bin" / "sudo"
        sudo.write_text(f'#!/bin/sh\nexec {" ".join(AGENT_PYTHON)} {APP_DIR}/guest_agent sudo "$@"\n')
        sudo.chmod(0o755)
        compile_all = ["-m", "compileall", "-q", "--invalidation-mode=unchecked-hash"]
        run_tool("chroot", tree, *AGENT_PYTHON, *compile_all, f"{APP_DIR}/guest_agent")
        pack(tree, output / IMAGE)

    agent_image().ensure(progress, build)


def warm_up(name: str) -> str | None:
    """Returns the cell that runs before a built-in template's snapshot is taken, if it has one."""
    file = _recipe(name) / "warm-up.py"
    return file.read_text() if file.exists() else None
