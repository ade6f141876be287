"""Runs a module or a script as if on Windows or macOS: `python other_system.py PLATFORM MODULE ARGUMENT...`.

The daemon's dependencies are gone for everyone, as after an install there. The standard library and other
packages must still work on Linux, so only vmpool's own modules see the other platform and what it lacks.
"""

import builtins
import runpy
import sys
import types

_LINUX_ONLY = {
    "os": {"O_PATH", "memfd_create", "pidfd_open", "sched_getaffinity"},
    "select": {"epoll"},
    "signal": {"pidfd_send_signal"},
    "socket": {"MSG_NOSIGNAL", "SOCK_NONBLOCK", "SO_PEERCRED"},
    "sys": set(),
}
_UNIX_ONLY = {
    "os": {"O_DIRECTORY", "O_NOFOLLOW", "O_NONBLOCK", "fork", "geteuid", "getuid", "uname"},
    "select": {"poll"},
    "signal": {"SIGHUP", "SIGKILL", "SIGPIPE", "SIGUSR2", "SIGWINCH"},
    "socket": {"AF_UNIX"},
}
_UNIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
# The daemon's dependencies, but for those that `mcp` brings along.
_NOT_INSTALLED = (
    "dns",
    "nats",
    "pathspec",
    "prometheus_client",
    "pyroute2",
    "requests",
    "tomli_w",
    "uvloop",
    "xxhash",
)


def pretend(platform):
    """Changes this process for good."""
    views = {}
    for name, lacking in _LINUX_ONLY.items():
        if platform == "win32":
            lacking = lacking | _UNIX_ONLY.get(name, set())
        views[name] = _view(__import__(name), lacking)
    views["sys"].platform = platform
    real_import = builtins.__import__

    def import_for(name, importer=None, local_names=None, fromlist=(), level=0):
        if (importer or {}).get("__name__", "").partition(".")[0] in ("vmpool", "guest_agent"):
            if platform == "win32" and name in _UNIX_MODULES:
                raise ModuleNotFoundError(f"No module named {name!r}")
            if name in views:
                return views[name]
        return real_import(name, importer, local_names, fromlist, level)

    builtins.__import__ = import_for
    sys.modules.update(dict.fromkeys(_NOT_INSTALLED))


def _view(module, lacking):
    def look_up(name):
        if name in lacking:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return getattr(module, name)

    view = types.ModuleType(module.__name__)
    view.__getattr__ = look_up
    return view


if __name__ == "__main__":
    pretend(sys.argv[1])
    del sys.argv[:2]
    if sys.argv[0].endswith(".py"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module(sys.argv[0], run_name="__main__")
