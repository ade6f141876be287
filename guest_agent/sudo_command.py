"""Implements the `sudo` command. It has no privilege of its own, and asks the agent."""

import getopt
import json
import os
import resource
import signal
import socket
import sys

from guest_agent.accounts import shell
from guest_agent.layout import SUDO_SOCKET

_USAGE = "usage: sudo [-EHnS] [-u USER] [-i | -s] [NAME=VALUE...] [COMMAND...]"
_ALWAYS_KEPT = ("TERM", "LANG", "LC_ALL", "TZ")


def _request(arguments: list[str]) -> dict[str, object]:
    long_options = ["user=", "preserve-env", "non-interactive", "login", "shell"]
    pairs, argv = getopt.getopt(arguments, "u:p:EHnSiskv", long_options)
    options = dict(pairs)
    keep_all = "-E" in options or "--preserve-env" in options
    env = {name: value for name, value in os.environ.items() if keep_all or name in _ALWAYS_KEPT}
    for name in ("HOME", "USER", "LOGNAME"):
        env.pop(name, None)
    env |= {
        "SUDO_USER": os.environ.get("USER", ""),
        "SUDO_UID": str(os.getuid()),
        "SUDO_GID": str(os.getgid()),
    }
    while argv and "=" in argv[0] and argv[0].partition("=")[0].isidentifier():
        name, _, value = argv.pop(0).partition("=")
        env[name] = value
    login = "-i" in options or "--login" in options
    if login or "-s" in options or "--shell" in options:
        through_shell = [shell()]
        if login:
            through_shell.append("-l")
        if argv:
            through_shell += ["-c", '"$@"', "sh", *argv]
        argv = through_shell
    if not argv and not options.keys() & {"-v", "-k"}:
        raise getopt.GetoptError("no command given")
    return {
        "argv": argv or ["true"],
        "user": options.get("-u") or options.get("--user") or "root",
        "env": env,
        "cwd": os.getcwd(),
        # The program joins the work that called it, and so ends with that work's time-out.
        "tag": resource.getrlimit(resource.RLIMIT_RSS)[0],
    }


def main(arguments: list[str]) -> int:
    """Has the agent run the command, passes signals on, and returns the exit status."""
    try:
        request = json.dumps(_request(arguments)).encode() + b"\n"
    except getopt.GetoptError as error:
        print(f"sudo: {error}\n{_USAGE}", file=sys.stderr)
        return 1
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(SUDO_SOCKET)
        socket.send_fds(agent, [b" "], [0, 1, 2])
        agent.sendall(request)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGWINCH):
            signal.signal(number, lambda received, _: agent.send(bytes([received])))
        exit_code, problem = json.loads(agent.makefile("rb").readline() or '[1, "the agent hung up"]')
    if problem:
        print(f"sudo: {problem}", file=sys.stderr)
    return int(exit_code)
