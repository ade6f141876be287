"""Installs and removes the systemd service."""

import grp
import hashlib
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any

from vmpool import paths
from vmpool.admin.host_checks import own_code, writable_by_others
from vmpool.admin.setup import set_up
from vmpool.config import Config, PoolConfig, ServerConfig, load_config
from vmpool.daemon.endpoints import StateInUse, locked_state
from vmpool.errors import HostError, host_error
from vmpool.host.programs import find_program, require_root
from vmpool.images.cache import Progress, recipe_dir
from vmpool.runtimes.selection import choose_runtime
from vmpool.text import printable

_GROUP = "vmpool"
_UNIT = Path(paths.SERVICE_UNIT)
_UNITS = (_UNIT, _UNIT.with_name("vmpool-sandboxes.service"))
_RECEIPT_VERSION = 1


def install(progress: Progress, start: bool, accept_known_holes: bool, allow_writable_code: bool) -> None:
    """Sets up, writes the units and any missing configuration, and starts the service if asked."""
    require_root("Installing the service")
    os.umask(0o022)
    if (loose := writable_by_others(own_code())) and not allow_writable_code:
        raise HostError(
            f"Another user can change {printable(min(loose))}, and the service would run that as root. "
            "Make a copy that is root's, with `sudo python3 -m venv /opt/vmpool` and "
            "`sudo /opt/vmpool/bin/pip install .`, and run this from there. "
            "On a host that is yours alone, add --allow-writable-code."
        )
    if start:
        _check_nothing_is_in_the_way()
    config_file, receipt = Path(paths.config_file()), _read_receipt()
    new_config = Config(server=ServerConfig(accept_known_holes=accept_known_holes))
    config = load_config(str(config_file)) if config_file.exists() else new_config
    if accept_known_holes and not config.server.accept_known_holes:
        raise HostError(f"{config_file} is yours, and stays. Set server.accept_known_holes = true in it.")
    # As the unit has it, so that a runtime which the service would refuse is refused before any change.
    os.environ["VMPOOL_DEPLOYMENT"] = "service"
    # Before the runtime is pinned, since only a boot shows whether KVM works.
    set_up(config, progress)
    try:
        if config_file.exists():
            progress.say(f"configuration: keeping {config_file}")
            _advise(config, progress)
        else:
            if _add_group():
                receipt["made_group"] = True
            choice = choose_runtime(PoolConfig().runtime)
            accept = json.dumps(accept_known_holes)
            text = _fill("vmpool.toml", runtime=choice.name, why=choice.why, group=_GROUP, accept=accept)
            _write(config_file, text)
            receipt["config_sha256"] = _digest(config_file)
            progress.say(f"configuration: {config_file}, pinned to {choice.name}")
        _write(_receipt_file(), json.dumps(receipt))
        for unit, text in zip(_UNITS, unit_texts(), strict=True):
            _write(unit, text)
    except OSError as error:
        raise host_error(error, "install the service") from None
    if _systemd_runs():
        _run("systemctl", "daemon-reload")
    _run("systemctl", "enable", _UNIT.name)
    if start:
        progress.say("service: starting")
        _run("systemctl", "restart", _UNIT.name, remedy="See `journalctl -u vmpool`")
    progress.say(f"service: {'running' if start else 'installed'}")
    if group := load_config(str(config_file)).server.socket_group:
        progress.say(f"To let a user call it: usermod -aG {group} USER")


def uninstall(progress: Progress) -> None:
    """Stops the service, and removes what `install` made. State and a changed configuration stay."""
    require_root("Removing the service")
    if not _UNIT.exists():
        progress.say("service: not installed")
        return
    _run("systemctl", "disable", _UNIT.name)
    if _systemd_runs():
        _run("systemctl", "stop", *(unit.name for unit in _UNITS if unit.exists()))
    config_file, receipt = Path(paths.config_file()), _read_receipt()
    if config_file.exists() and _digest(config_file) == receipt["config_sha256"]:
        config_file.unlink()
        with suppress(OSError):
            config_file.parent.rmdir()
    if config_file.exists():
        progress.say(f"configuration: keeping {config_file}, which is yours, and its group")
    else:
        if receipt["made_group"] and _has_group():
            _run("groupdel", _GROUP)
        _receipt_file().unlink(missing_ok=True)
    for unit in _UNITS:
        unit.unlink(missing_ok=True)
    if _systemd_runs():
        _run("systemctl", "daemon-reload")
    progress.say(f"service: removed. Tokens and sandboxes stay in {paths.state_dir()}")


def unit_texts() -> list[str]:
    """Returns the units' texts, for this Python and for the paths that this command was given."""
    variables = {
        "VMPOOL_CONFIG": paths.config_file(),
        "VMPOOL_CACHE": paths.cache_dir(),
        **{name: os.environ[name] for name in ("VMPOOL_TIME_SCALE",) if name in os.environ},
        **({"VMPOOL_HOME": paths.state_dir()} if os.environ.get("VMPOOL_HOME") else {}),
    }
    writable = [paths.state_dir()]
    with suppress(HostError):
        config = load_config()
        writable += map(os.path.dirname, filter(None, (config.server.socket, config.audit.checkpoint_file)))
    fields = {
        "python": _quoted(sys.executable),
        "environment": " ".join(_quoted(f"{name}={value}") for name, value in variables.items()),
        "writable": " ".join(_quoted(f"-{path}") for path in dict.fromkeys(writable)),
    }
    return [_fill(unit.name, **fields) for unit in _UNITS]


def _quoted(word: str) -> str:
    if not word.isprintable() or set(word) & set("\"'\\$"):
        raise HostError(f"A unit cannot name {printable(word)}. Use a path with no quote, $ or backslash.")
    return '"' + word.replace("%", "%%") + '"'


def _check_nothing_is_in_the_way() -> None:
    if not _systemd_runs():
        raise HostError("systemd is not running here. Add --no-start, or run `vmpool serve` some other way.")
    is_ours = subprocess.run([find_program("systemctl"), "is-active", "--quiet", _UNIT.name]).returncode == 0
    try:
        with locked_state():
            pass
    except StateInUse:
        if not is_ours:
            raise HostError(
                "A daemon that systemd did not start is running. End it with `vmpool stop` first."
            ) from None


def _advise(config: Config, progress: Progress) -> None:
    for name, pool in config.pools.items():
        if pool.runtime == "auto" and not pool.snapshot:
            found = choose_runtime(pool.runtime).name
            progress.say(
                f'pool {name}: set runtime = "{found}", or a change of the host could change it unseen'
            )
    if not config.server.socket_group:
        progress.say("configuration: only root can use the socket until server.socket_group names a group")


def _systemd_runs() -> bool:
    return os.path.isdir("/run/systemd/system")


def _has_group() -> bool:
    return any(group.gr_name == _GROUP for group in grp.getgrall())


def _add_group() -> bool:
    if is_new := not _has_group():
        _run("groupadd", "--system", _GROUP)
    return is_new


def _receipt_file() -> Path:
    return Path(paths.state_dir(), "service.json")


def _read_receipt() -> dict[str, Any]:
    """Reads what `install` made, so that `uninstall` removes nothing else."""
    receipt = {"version": _RECEIPT_VERSION, "made_group": False, "config_sha256": None}
    with suppress(OSError, ValueError):
        receipt |= json.loads(_receipt_file().read_text())
    return receipt


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _fill(name: str, **fields: str) -> str:
    return Template((recipe_dir("deploy") / "systemd" / name).read_text()).substitute(fields)


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    fresh = file.with_name(f".{file.name}.new")
    fresh.write_text(text)
    fresh.rename(file)


def _run(program: str, *arguments: str, remedy: str = "Correct that, and run this again") -> None:
    done = subprocess.run([find_program(program), *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        said = printable(done.stderr.strip().partition(b"\n")[0], 300)
        raise HostError(f"`{program} {' '.join(arguments)}` failed: {said.rstrip('.')}. {remedy}.")
