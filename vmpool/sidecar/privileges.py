"""Gives up root, for good."""

import logging
import os
import signal
import sys

from guest_agent import libc

GATEWAY_UID, MONITOR_UID = 1_899_999_999, 1_899_999_998
"""Just below the jails' range. They are fixed, so that a host's firewall can tell sandboxes' traffic."""
_NOBODY = 65534
_SET_DEATH_SIGNAL, _SET_DUMPABLE, _SET_NO_NEW_PRIVILEGES = 1, 4, 38


class _LateImports:
    def find_spec(self, name: str, *_: object) -> None:
        logging.warning("%s is imported late, which fails where only root can read vmpool's files", name)


def drop_privileges(uid: int) -> None:
    """Switches to an unprivileged user, and has the process die with its parent.

    The program's own files may be out of reach afterwards, so whatever loads lazily must be loaded.
    """
    sys.meta_path.insert(0, _LateImports())
    os.chdir("/")
    if os.geteuid() == 0:
        os.setgroups([])
        try:
            os.setgid(uid)
        except OSError:
            # A container may have only the first 65,536 ids.
            uid = _NOBODY
            os.setgid(uid)
        os.setuid(uid)
    for option, value in (
        (_SET_NO_NEW_PRIVILEGES, 1),
        (_SET_DUMPABLE, 0),
        (_SET_DEATH_SIGNAL, signal.SIGKILL),
    ):
        libc.call("prctl", option, int(value), 0, 0, 0)
