"""The template's users, and acting as one of them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from guest_agent.layout import AGENT_DIR
from guest_agent.settings import settings
from guest_agent.task import Refusal

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str

    def resolve(self, path: bytes) -> bytes:
        """Relative paths, and those that begin with `~/`, start at home."""
        if path == b"~" or path.startswith(b"~/"):
            path = path[1:].lstrip(b"/")
        return os.path.join(os.fsencode(self.home), path)


def _table(path: str) -> list[list[str]]:
    # Read by hand: the C library's look-up would load the template's plug-ins into the agent.
    try:
        with open(path, errors="replace") as file:
            rows = [line.rstrip("\n").split(":") for line in file]
    except OSError:
        return []
    return [row for row in rows if len(row) >= 4 and row[2].isdigit()]


def _look_up(name: str) -> Account:
    for row in _table("/etc/passwd"):
        if row[0] == name and len(row) >= 6 and row[3].isdigit():
            groups = [int(group[2]) for group in _table("/etc/group") if name in group[3].split(",")]
            return Account(name, int(row[2]), int(row[3]), [int(row[3]), *groups], row[5])
    raise Refusal(f"The sandbox has no user {name!r}. Use 'user' or 'root'.")


@cache
def _built_in(name: str) -> Account:
    """Looked up once, so that these two work whatever happens to /etc/passwd."""
    try:
        return _look_up(name)
    except Refusal:
        return Account(name, 0, 0, [0], "/root") if name == "root" else Account(name, 1000, 1000, [1000], "/")


def find_account(name: str | None) -> Account:
    return _built_in(name or "user") if name in (None, "user", "root") else _look_up(str(name))


def owner_names(path: str) -> dict[int, str]:
    """Maps ids to names, from /etc/passwd or /etc/group."""
    return {int(row[2]): row[0][:64] for row in _table(path)}


@contextmanager
def acting_as(account: Account, really: bool = False) -> Iterator[None]:
    """Takes on an account's permissions. With `really`, a program started meanwhile keeps only those."""
    os.setgroups(account.groups)
    try:
        os.setresgid(account.gid if really else 0, account.gid, 0)
        os.setresuid(account.uid if really else 0, account.uid, 0)
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


def base_environment(account: Account) -> dict[str, str]:
    return {
        "PATH": f"{AGENT_DIR}/bin:{account.home.rstrip('/')}/.local/bin:{_SYSTEM_PATH}",
        "HOME": account.home,
        "USER": account.name,
        "LOGNAME": account.name,
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
    }


def environment(account: Account, arguments: dict[str, Any]) -> dict[str, str]:
    """The account's defaults, then the sandbox's variables, then those of this one call."""
    if arguments.get("terminal"):
        interaction = {"TERM": "xterm-256color"}
    else:
        interaction = {
            "TERM": "dumb",
            "PAGER": "cat",
            "GIT_PAGER": "cat",
            "GIT_EDITOR": "true",
            "GIT_TERMINAL_PROMPT": "0",
            "DEBIAN_FRONTEND": "noninteractive",
        }
    chosen = {**arguments.get("sandbox_env", {}), **arguments.get("env", {})}
    return {**base_environment(account), **interaction, **settings.env, **chosen}
