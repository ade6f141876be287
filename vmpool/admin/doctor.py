"""Checks the host without changing it, for `vmpool doctor`."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vmpool import __version__, paths
from vmpool.admin import host_checks
from vmpool.client import admin_calls
from vmpool.client.blocking import Transport
from vmpool.config import Config, PoolConfig, load_config
from vmpool.errors import VmpoolError
from vmpool.fronts.tls import load_tls
from vmpool.gateway.settings import read_ca_file, read_secrets
from vmpool.host import cgroups
from vmpool.host.kvm import kvm_problem
from vmpool.host.programs import require_programs
from vmpool.host.user_namespaces import require_user_namespaces
from vmpool.images import rootfs
from vmpool.images.templates import BUILT_IN, Templates
from vmpool.policy.rules import in_words
from vmpool.runtimes.interface import Runtime
from vmpool.runtimes.machine import CHECK_THE_HOST
from vmpool.runtimes.selection import choose_runtime
from vmpool.text import printable, size

_LOW_DISK_BYTES = 2 << 30
_OLD_IMAGE_DAYS = 30
_REFRESH = "Run `vmpool setup --refresh`, or import a newer bundle."


@dataclass(frozen=True)
class Finding:
    """Holds the outcome of one check, with its remedy."""

    check: str
    level: str
    """`ok`, `warning` or `error`."""
    message: str
    remedy: str = ""


def _problem(check: str, level: str, text: str) -> Finding:
    """Makes a finding of an error's text.

    vmpool's errors give the cause in their first sentence, and the remedy after it.
    """
    cause, _, remedy = text.partition(". ")
    return Finding(check, level, cause.rstrip(".") + ".", remedy)


def _attempt(check: str, describe: Callable[[], object], level: str = "error") -> Finding:
    try:
        return Finding(check, "ok", str(describe()))
    except VmpoolError as error:
        return _problem(check, level, str(error))


def examine(config_path: str | None) -> Iterator[Finding]:
    """Yields a finding for each check of the host, the daemon and the configuration."""
    if problem := kvm_problem():
        yield Finding(
            "kvm", "warning", f"No Firecracker: {problem}.", "Use a host with working KVM, or gVisor."
        )
    else:
        yield Finding("kvm", "ok", "Present; `vmpool setup` tries a real boot.")
    yield from _examine_disk()
    yield from _examine_programs()
    if os.geteuid() != 0:
        # Only a warning, since this user may be a client of root's daemon.
        yield _attempt("user namespaces", _describe_user_namespaces, level="warning")
    yield from _examine_daemon()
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
    yield _attempt("cgroups", _describe_cgroups, "warning" if config.gvisor.without_limits else "error")
    if config.server.tls_cert:
        yield _attempt("tls", lambda: load_tls(config.server) and "The certificate and its key load.")
    yield _examine_image("agent image", lambda: rootfs.agent_image().require())
    runtimes: list[Runtime] = []
    for name, pool in config.pools.items():
        yield from _examine_pool(config, f"pool {name}", pool, runtimes)
    yield from _examine_host(runtimes)


def _examine_host(runtimes: list[Runtime]) -> Iterator[Finding]:
    programs = [path for runtime in runtimes for path in runtime.programs.values()]
    checks = [
        *host_checks.for_any_runtime(),
        host_checks.only_root_writes(
            [Path(paths.state_dir()), Path(paths.cache_dir()), *programs, *host_checks.own_code()]
        ),
    ]
    for runtime in {runtime.name: runtime for runtime in runtimes}.values():
        checks += runtime.check_host()
    for check, well, problem in checks:
        yield _problem(check, "warning", problem) if problem else Finding(check, "ok", well)


def _examine_image(check: str, find: Callable[[], str | Path], remedy: str = _REFRESH) -> Finding:
    try:
        days = int((time.time() - os.stat(path := find()).st_mtime) / 86400)
    except (VmpoolError, OSError) as error:
        return _problem(check, "error", str(error))
    if days > _OLD_IMAGE_DAYS:
        return Finding(check, "warning", f"{path} is {days} days old, and lacks the fixes since.", remedy)
    return Finding(check, "ok", f"{path} is {days} days old.")


def _examine_pool(config: Config, check: str, pool: PoolConfig, runtimes: list[Runtime]) -> Iterator[Finding]:
    if pool.snapshot:
        return
    templates = Templates(Path(paths.state_dir()))
    remedy = (
        _REFRESH if pool.template in BUILT_IN else "Build it again with `vmpool template build --no-cache`."
    )
    yield (found := _examine_image(f"{check}: template", lambda: templates.find(pool.template).image, remedy))
    try:
        choice = choose_runtime(pool.runtime)
        runtime = choice.open(config, found.level != "error" and templates.find(pool.template).containers)
    except VmpoolError as error:
        yield _problem(f"{check}: runtime", "error", str(error))
        return
    yield Finding(f"{check}: runtime", "ok", f"{runtime.name} {runtime.version}, because {choice.why}.")
    runtimes.append(runtime)
    yield _attempt(f"{check}: network", lambda: _describe_network(config, pool, runtime))
    if kernel := runtime.programs.get("kernel"):
        remedy = "Replace it." if config.firecracker.kernel else _REFRESH
        yield _examine_image(f"{check}: guest kernel", lambda: kernel, remedy)
    if runtime.warning:
        yield _problem(f"{check}: runtime version", "warning", runtime.warning)
    if runtime.version not in runtime.tested_versions.get(machine := os.uname().machine, ()):
        untested = f"This vmpool was not tested on {runtime.name} {runtime.version} for {machine}."
        remedy = "Run `vmpool drill` here, and `scripts/test` from a checkout."
        yield Finding(f"{check}: runtime tests", "warning", untested, remedy)


def _examine_disk() -> Iterator[Finding]:
    for check, path, variable in (
        ("state directory", paths.state_dir(), "VMPOOL_HOME"),
        ("image cache", paths.cache_dir(), "VMPOOL_CACHE"),
    ):
        existing = next(parent for parent in (Path(path), *Path(path).parents) if os.path.exists(parent))
        free = shutil.disk_usage(existing).free
        if free > _LOW_DISK_BYTES:
            level = "ok"
        elif free > _LOW_DISK_BYTES // 16:
            level = "warning"
        else:
            level = "error"
        remedy = "" if level == "ok" else f"Free some space, or move it with {variable}."
        yield Finding(check, level, f"{path} has {size(free)} free.", remedy)


def _examine_programs() -> Iterator[Finding]:
    """Checks for the programs that build images.

    A missing one is only a warning, since a bundle can bring the images.
    """
    for check, programs in (
        ("programs for built-in images", ("mmdebstrap", "mkfs.erofs")),
        ("programs for your own templates", ("skopeo", "umoci", "mkfs.erofs")),
    ):
        yield _attempt(check, partial(_describe_programs, programs), level="warning")


def _describe_programs(programs: tuple[str, ...]) -> str:
    require_programs(*programs)
    return f"Found {', '.join(programs)}."


def _describe_user_namespaces() -> str:
    require_user_namespaces()
    return "This user may make them, as a daemon without root must."


def _describe_secrets(config: Config) -> str:
    read_ca_file(config)
    return f"Readable: {', '.join(read_secrets(config)) or 'none is in use'}."


def _describe_network(config: Config, pool: PoolConfig, runtime: Runtime) -> str:
    runtime.check_network()
    return f"Allows {in_words(config.rules_of(pool).as_text()[0])}."


def _describe_cgroups() -> str:
    return f"Version {cgroups.version()}, with all controllers, under {cgroups.parents()[0]}."


def _examine_daemon() -> Iterator[Finding]:
    try:
        with closing(Transport(reconnect_s=0)) as transport:
            state = transport.send(admin_calls.status())
    except VmpoolError as error:
        yield _problem("daemon", "warning", str(error))
        return
    if state["version"] != __version__:
        mismatch = f"The daemon is {state['version']}, and this is {__version__}."
        yield Finding("daemon", "warning", mismatch, "Restart it.")
        return
    yield Finding("daemon", "ok", f"Running, with pid {state['pid']}.")
    for name, pool in state["pools"].items():
        if failure := pool["last_error"]:
            cause = printable(failure).replace(CHECK_THE_HOST, "").strip()
            yield Finding(f"pool {name}: clones", "error", cause, "The daemon's log has each failure.")
        if failure := pool["roll_error"]:
            yield _problem(f"pool {name}: update", "warning", printable(failure))
