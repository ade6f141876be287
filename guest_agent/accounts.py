"""Looks up the template's users, and acts as one of them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from guest_agent.layout import AGENT_DIR
from guest_agent.settings import settings
from guest_agent.task import NoSuchUser, Refusal

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Account(NamedTuple):
    """Describes a user of the sandbox."""

    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str


def _table(path: str) -> list[list[str]]:
    # Read by hand: the C library's look-up would load the template's plug-ins into the agent.
    try:
        with open(path, errors="replace") as file:
            rows = [line.rstrip("\n").split(":") for line in file]
    except OSError:
        return []
    return [row for row in rows if len(row) >= 4 and row[2].isdigit()]


def _look_up(spec: str) -> Account:
    """Finds an account by name or number, perhaps with a group after a colon."""
    name, _, group = spec.partition(":")
    rows = (row for row in _table("/etc/passwd") if len(row) >= 6 and row[3].isdigit())
    if row := next((row for row in rows if name in (row[0], row[2])), None):
        name, uid, gid, home = row[0], int(row[2]), int(row[3]), row[5]
    elif name == "root" or name.isdecimal():
        uid, gid, home = 0 if name == "root" else int(name), 0, "/"
    else:
        raise NoSuchUser(f"The sandbox has no user {name!r}. Use {settings.user!r} or 'root'.")
    if not group:
        groups = [int(row[2]) for row in _table("/etc/group") if name in row[3].split(",")]
        return Account(name, uid, gid, [gid, *groups], home)
    if not (number := next((row[2] for row in _table("/etc/group") if row[0] == group), group)).isdecimal():
        raise Refusal(f"The sandbox has no group {group!r}.")
    return Account(name, uid, int(number), [int(number)], home)


# Looked up once, so that the template's user and root work whatever happens to /etc/passwd.
_look_up_once = cache(_look_up)


def find_account(name: str | None) -> Account:
    """Returns the named account, or the template's user for None."""
    if name in (None, settings.user, "root"):
        return _look_up_once(name or settings.user)
    return _look_up(name or settings.user)


def workdir() -> str:
    """Returns the sandbox's working directory, which is the same for every user."""
    return settings.chosen_workdir or settings.workdir or find_account(None).home


def resolve(arguments: dict[str, Any], path: bytes) -> bytes:
    """Returns a call's path as an absolute one.

    A relative path starts in the working directory, and `~` is the home of the call's user.
    """
    home = find_account(arguments.get("user")).home
    if path == b"~" or path.startswith(b"~/"):
        return os.path.join(os.fsencode(home), path[1:].lstrip(b"/"))
    # Only E2B's calls have these arguments, and on E2B each user starts at home.
    is_for_e2b = arguments.get("privileged") or arguments.get("argv")
    return os.path.join(os.fsencode((settings.workdir or home) if is_for_e2b else workdir()), path)


def find_actor(arguments: dict[str, Any]) -> Account:
    """Returns whose permissions a file call has. They are root's only if the user could take them anyway."""
    is_privileged = arguments.get("privileged") and settings.allows_sudo
    return find_account("root" if is_privileged else arguments.get("user"))


@cache
def shell() -> str:
    """Returns the path of bash, or of sh if the template has no bash."""
    return next((path for path in ("/bin/bash", "/usr/bin/bash") if os.path.exists(path)), "/bin/sh")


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
    """Returns an account's usual variables, with those of the template."""
    usual = {
        "HOME": account.home,
        "USER": account.name,
        "LOGNAME": account.name,
        "SHELL": shell(),
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
    }
    path = settings.template_env.get("PATH") or f"{account.home.rstrip('/')}/.local/bin:{_SYSTEM_PATH}"
    return {**usual, **settings.template_env, "PATH": f"{AGENT_DIR}/bin:{path}"}


def environment(account: Account, arguments: dict[str, Any]) -> dict[str, str]:
    """Returns a program's variables: the account's, then the sandbox's, then those of this one call."""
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
    return {**interaction, **base_environment(account), **settings.network_env, **chosen}
