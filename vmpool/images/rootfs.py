"""Builds the agent image and the templates from the recipes in `rootfs/`."""

import shutil
from functools import cache
from pathlib import Path

import guest_agent
from guest_agent.layout import AGENT_PYTHON, APP_DIR, TUNNEL_FIFOS
from vmpool.host.programs import require_programs
from vmpool.images.cache import Artifact, Progress, content_key, recipe_dir
from vmpool.images.tools import SUITE, debian_tree, run_tool

PACK = ("mkfs.erofs", "--quiet", "-E", "noinline_data")
"""gVisor cannot map file data that is stored inline."""
IMAGE = "image.erofs"
TREE = "tree"
_BORROWED_IMAGES = {"data": "python"}
"""These templates differ from another only in their warm-up."""
_AGENT_SOURCE = Path(guest_agent.__file__).parent


def _recipe(name: str) -> Path:
    return recipe_dir("rootfs") / name


def _recipe_key(name: str) -> str:
    return content_key([SUITE, *((_recipe(name) / file).read_bytes() for file in ("packages", "build"))])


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
    return Artifact(f"template-{name}", _recipe_key(name), f"template `{name}`", needs_mib=3000)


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
    run_tool("sh", _recipe(name) / "build", scratch / "debian", output, on_line=progress.tick)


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
