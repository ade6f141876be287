"""Says where things live, in plain strings, because the client imports this and pathlib is slow to load."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

SYSTEM_SOCKET = "/run/vmpool/vmpool.sock"
SERVICE_UNIT = "/etc/systemd/system/vmpool.service"
_MAX_SOCKET_PATH = 107


def _is_root() -> bool:
    return sys.platform != "win32" and os.geteuid() == 0


def _choose(variable: str, system: str, xdg_variable: str, xdg_default: str, name: str = "vmpool") -> str:
    if chosen := os.environ.get(variable):
        return os.path.abspath(chosen)
    if _is_root():
        return system
    return os.path.join(os.environ.get(xdg_variable) or os.path.expanduser(xdg_default), name)


def config_file() -> str:
    """Returns the path of the configuration file."""
    return _choose(
        "VMPOOL_CONFIG", "/etc/vmpool/vmpool.toml", "XDG_CONFIG_HOME", "~/.config", "vmpool/vmpool.toml"
    )


def state_dir() -> str:
    """Returns the path of the state directory."""
    return _choose("VMPOOL_HOME", "/var/lib/vmpool", "XDG_STATE_HOME", "~/.local/state")


def cache_dir() -> str:
    """Returns the path of the image cache. Only root can build images, so every user reads root's."""
    return os.path.abspath(os.environ.get("VMPOOL_CACHE") or "/var/cache/vmpool")


def state_socket() -> str:
    """Leads to the socket of the daemon that owns the state directory, wherever that is configured."""
    return os.path.join(state_dir(), "vmpool.sock")


def default_socket() -> str:
    """Returns the socket's path for a configuration that names none."""
    if os.environ.get("VMPOOL_HOME"):
        return state_socket()
    if _is_root():
        return SYSTEM_SOCKET
    runtime_dir = os.environ.get("XDG_RUNTIME_DIR")
    return os.path.join(runtime_dir, "vmpool", "vmpool.sock") if runtime_dir else state_socket()


@contextmanager
def socket_address(path: str) -> Iterator[str]:
    """Gives an address for `path` that fits in a Unix socket's name, however deep the path is."""
    if sys.platform != "linux" or len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
        yield path
        return
    directory = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{os.path.basename(path)}"
    finally:
        os.close(directory)
