"""Gets what each pool needs, and proves it by restoring a snapshot, for `vmpool setup`."""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import uvloop

from vmpool import paths
from vmpool.config import Config, PoolConfig
from vmpool.daemon.endpoints import StateInUse, locked_state
from vmpool.errors import HostError, host_error
from vmpool.host.programs import require_programs, require_root
from vmpool.images import rootfs
from vmpool.images.cache import Progress
from vmpool.images.templates import BUILT_IN, Templates
from vmpool.pool.template import open_template
from vmpool.runtimes.selection import (
    RUNTIMES,
    check_is_patched,
    choose_runtime,
    forget_failed_boot,
    must_be_patched,
    runtime_named,
)


def set_up(config: Config, progress: Progress, refresh: bool = False, build_only: bool = False) -> None:
    """Installs each pool's runtime and images, and unless `build_only` tries its snapshot."""
    require_root("Setting up")
    os.umask(0o022)
    try:
        forget_failed_boot()
        if refresh:
            # Checked first: an image that is marked as outdated fails every setup until it is replaced.
            require_programs("mmdebstrap")
            _outdate_images()
        for name, pool in config.pools.items():
            if pool.snapshot:
                continue
            if build_only:
                names = RUNTIMES if pool.runtime == "auto" else [pool.runtime]
                _install(config, pool.template, names, progress)
            else:
                _set_up_pool(config, name, pool, progress)
    except OSError as error:
        raise host_error(error, "set up") from None


def _outdate_images() -> None:
    """Marks whatever comes from Debian to be built again, and removes older builds that are unused."""
    records = Path(paths.state_dir()).glob("machines/*/machine.json")
    in_use = "".join(map(_text_of, records))
    of_runtimes = (artifact for runtime in RUNTIMES.values() for artifact in runtime.debian_artifacts())
    templates = (rootfs.template_image(name) for name in BUILT_IN)
    for artifact in {*rootfs.agent_parts(), *templates, *of_runtimes}:
        for generation in artifact.generations[:-1]:
            if f"{generation}/" not in in_use:
                shutil.rmtree(generation)
        artifact.outdate()


def _text_of(record: Path) -> str:
    with suppress(FileNotFoundError):
        return json.dumps(json.loads(record.read_text()), ensure_ascii=False)
    return ""


def install_template(config: Config, name: str, runtime: str, progress: Progress) -> None:
    """Gets all that it takes to run the template on this host."""
    _install(config, name, [choose_runtime(runtime).name], progress)


def _install(config: Config, name: str, runtimes: Iterable[str], progress: Progress) -> None:
    if name in BUILT_IN:
        rootfs.build_template(name, config.images.debian_mirror, progress)
    containers = Templates(Path(paths.state_dir())).find(name).containers
    for runtime in runtimes:
        runtime_type = runtime_named(runtime)
        runtime_type.install(config, progress, containers)
        # Also where no pool is opened: while a daemon runs, and for a container's image.
        if must_be_patched(config):
            check_is_patched(config, runtime_type(runtime_type.find(config, containers)))
    rootfs.build_agent(config.images.debian_mirror, progress)


def _set_up_pool(config: Config, name: str, pool: PoolConfig, progress: Progress) -> None:
    choice = choose_runtime(pool.runtime)
    progress.say(f"pool {name}: runtime {choice.name}, because {choice.why}")
    install_template(config, pool.template, pool.runtime, progress)
    try:
        with locked_state() as state_dir:
            progress.say(f"pool {name}: trying its snapshot")
            runtime = uvloop.run(_prove(config, pool, state_dir))
    except StateInUse:
        progress.say(f"pool {name}: built. The running daemon moves on to it by itself")
    except HostError:
        if choose_runtime(pool.runtime) == choice:
            raise
        # The trial boot failed, and `auto` has moved on to a runtime that is not installed yet.
        _set_up_pool(config, name, pool, progress)
    else:
        progress.say(f"pool {name}: ready, on {runtime}")


async def _prove(config: Config, pool: PoolConfig, state_dir: Path) -> str:
    source, guest = await open_template(config, pool, state_dir)
    await guest.remove()
    return f"{source.runtime.name} {source.runtime.version}"
