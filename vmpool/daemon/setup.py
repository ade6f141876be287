"""`vmpool setup`: gets what each pool needs, and proves it by restoring a snapshot."""

import os
from pathlib import Path

import uvloop

from vmpool import paths
from vmpool.config import Config, PoolConfig
from vmpool.daemon.endpoints import StateInUse, locked_state
from vmpool.errors import HostError, host_error
from vmpool.host.programs import require_root
from vmpool.images import rootfs
from vmpool.images.cache import Progress
from vmpool.images.templates import BUILT_IN, Templates
from vmpool.pool.source import open_source
from vmpool.runtimes.selection import choose_runtime, forget_failed_boot


def set_up(config: Config, progress: Progress) -> None:
    require_root("Setting up")
    os.umask(0o022)
    try:
        forget_failed_boot()
        for name, pool in config.pools.items():
            if not pool.snapshot:
                _set_up_pool(config, name, pool, progress)
    except OSError as error:
        raise host_error(error, "set up") from None


def install_template(config: Config, name: str, runtime: str, progress: Progress) -> None:
    """Gets all that it takes to run the template."""
    if name in BUILT_IN:
        rootfs.build_template(name, config.images.debian_mirror, progress)
    containers = Templates(Path(paths.state_dir())).find(name).containers
    choose_runtime(runtime).install(config, progress, containers)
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
        progress.say(f"pool {name}: built. The running daemon picks up new images when it is restarted")
    except HostError:
        if choose_runtime(pool.runtime) == choice:
            raise
        # The trial boot failed, and `auto` has moved on to a runtime that is not installed yet.
        _set_up_pool(config, name, pool, progress)
    else:
        progress.say(f"pool {name}: ready, on {runtime}")


async def _prove(config: Config, pool: PoolConfig, state_dir: Path) -> str:
    source, guest = await open_source(config, pool, state_dir)
    await guest.remove()
    return f"{source.runtime.name} {source.runtime.version}"
