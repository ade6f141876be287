"""`vmpool doctor`: checks the host without changing it."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from vmpool import paths
from vmpool.client.blocking import Transport
from vmpool.client.call import raw
from vmpool.config import Config, PoolConfig, load_config
from vmpool.errors import VmpoolError
from vmpool.gateway.settings import read_ca_file, read_secrets
from vmpool.host import cgroups
from vmpool.host.kvm import kvm_problem
from vmpool.host.programs import require_root
from vmpool.images import rootfs
from vmpool.images.templates import Templates
from vmpool.policy.rules import in_words
from vmpool.runtimes.interface import Runtime
from vmpool.runtimes.selection import choose_runtime
from vmpool.text import size

_LOW_DISK_BYTES = 2 << 30


@dataclass(frozen=True)
class Finding:
    check: str
    level: str
    """`ok`, `warning` or `error`."""
    message: str
    remedy: str = ""


def _problem(check: str, level: str, text: str) -> Finding:
    """vmpool's errors give the cause in their first sentence, and the remedy after it."""
    cause, _, remedy = text.partition(". ")
    return Finding(check, level, cause.rstrip(".") + ".", remedy)


def _attempt(check: str, describe: Callable[[], object], level: str = "error") -> Finding:
    try:
        return Finding(check, "ok", str(describe()))
    except VmpoolError as error:
        return _problem(check, level, str(error))


def examine(config_path: str | None) -> Iterator[Finding]:
    yield _attempt("root", _describe_user)
    yield _attempt(
        "cgroups", lambda: cgroups.parents() and f"Version {cgroups.version()}, with all controllers."
    )
    if problem := kvm_problem():
        yield Finding(
            "kvm", "warning", f"No Firecracker: {problem}.", "Use a host with working KVM, or gVisor."
        )
    else:
        yield Finding("kvm", "ok", "Present; `vmpool setup` tries a real boot.")
    yield from _examine_disk()
    yield _attempt("daemon", _describe_daemon, level="warning")
    try:
        config = load_config(config_path)
    except VmpoolError as error:
        yield _problem("configuration", "error", str(error))
        return
    file = config_path or paths.config_file()
    yield Finding(
        "configuration", "ok", file if os.path.exists(file) else f"Defaults; {file} does not exist."
    )
    if config.secrets or config.network.ca_file:
        # The daemon may have variables that this shell lacks.
        yield _attempt("secrets", lambda: _describe_secrets(config), level="warning")
    yield _attempt("agent image", lambda: rootfs.agent_image().require())
    for name, pool in config.pools.items():
        yield from _examine_pool(config, f"pool {name}", pool)


def _examine_pool(config: Config, check: str, pool: PoolConfig) -> Iterator[Finding]:
    if pool.snapshot:
        return
    templates = Templates(Path(paths.state_dir()))
    yield (found := _attempt(f"{check}: template", lambda: templates.find(pool.template).image))
    try:
        choice = choose_runtime(pool.runtime)
        runtime = choice.open(config, found.level == "ok" and templates.find(pool.template).containers)
    except VmpoolError as error:
        yield _problem(f"{check}: runtime", "error", str(error))
        return
    yield Finding(f"{check}: runtime", "ok", f"{runtime.name} {runtime.version}, because {choice.why}.")
    if os.geteuid() == 0:
        yield _attempt(f"{check}: network", lambda: _describe_network(config, pool, runtime))
    if runtime.warning:
        yield _problem(f"{check}: runtime version", "warning", runtime.warning)


def _examine_disk() -> Iterator[Finding]:
    for check, path, variable in (
        ("state directory", paths.state_dir(), "VMPOOL_HOME"),
        ("image cache", paths.cache_dir(), "VMPOOL_CACHE"),
    ):
        existing = next(parent for parent in (Path(path), *Path(path).parents) if os.path.exists(parent))
        free = shutil.disk_usage(existing).free
        level = "ok" if free > _LOW_DISK_BYTES else "warning" if free > _LOW_DISK_BYTES // 16 else "error"
        remedy = "" if level == "ok" else f"Free some space, or move it with {variable}."
        yield Finding(check, level, f"{path} has {size(free)} free.", remedy)


def _describe_secrets(config: Config) -> str:
    read_ca_file(config)
    return f"Readable: {', '.join(read_secrets(config)) or 'none is in use'}."


def _describe_network(config: Config, pool: PoolConfig, runtime: Runtime) -> str:
    runtime.check_network()
    return f"Allows {in_words(config.rules_of(pool).as_text()[0])}."


def _describe_user() -> str:
    require_root("The daemon")
    return "Running as root."


def _describe_daemon() -> str:
    with closing(Transport()) as transport:
        return f"Running, with pid {transport.send(raw('status'))['pid']}."
