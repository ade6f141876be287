"""Defines errors by what the caller can do about them. Failing guest code is a result, never an error."""

import errno
from typing import Any

from vmpool.text import printable


class VmpoolError(Exception):
    """The base of every error that vmpool raises."""


class BadRequest(VmpoolError):
    """An argument is wrong or past a limit. Nothing ran."""


class NotFound(BadRequest):
    """It names something that does not exist. Clients see a `BadRequest`."""


class NoSuchUser(BadRequest):
    """The sandbox has no such account. Clients see a `BadRequest`."""


class NotAllowed(VmpoolError):
    """The caller's token or user may not do this."""


class AtCapacity(VmpoolError):
    """There is no room for the call now, as `reason` says. Nothing ran. Try again after `retry_after_s`."""

    def __init__(self, message: str, retry_after_s: float = 1.0, reason: str = "busy") -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s
        self.reason = reason


class SandboxGone(VmpoolError):
    """The sandbox has ended or never existed; `reason` says which."""

    def __init__(self, message: str, reason: str = "not_found") -> None:
        super().__init__(message)
        self.reason = reason


class CallInterrupted(VmpoolError):
    """The sandbox was paused during the call. The work goes on when it is resumed; the result is lost."""


class FileError(VmpoolError):
    """A file call failed in the sandbox, which is still usable. `errno` is Linux's."""

    def __init__(self, message: str, errno: int = errno.EIO) -> None:
        super().__init__(message)
        self.errno = errno


class DaemonUnavailable(VmpoolError):
    """The daemon cannot be reached. Unless this is a `CallLost`, the call did not run."""


class CallLost(DaemonUnavailable):
    """The connection broke, and the call could not be picked up. It may have run, but only once."""


class HostError(VmpoolError):
    """The host's configuration, images or runtime need an operator's attention."""


class DiskFull(HostError):
    """The host's disk has no room. Clients see a `HostError`."""


class StorageQuotaFull(NotAllowed):
    """A save would pass its tenant's quota. Clients see a `NotAllowed`."""


_BY_NAME: dict[str, type[VmpoolError]] = {
    kind.__name__: kind
    for kind in (
        BadRequest,
        NotAllowed,
        AtCapacity,
        SandboxGone,
        CallInterrupted,
        FileError,
        CallLost,
        DaemonUnavailable,
        HostError,
    )
}


_AMONG_NODES: dict[str, type[VmpoolError]] = {"NotFound": NotFound, "NoSuchUser": NoSuchUser, **_BY_NAME}


def to_wire(error: VmpoolError, for_a_node: bool = False) -> list[Any]:
    """Encodes an error. Only another node is told the kinds that clients see as `BadRequest`."""
    kinds = _AMONG_NODES if for_a_node else _BY_NAME
    name = next((name for name, kind in kinds.items() if isinstance(error, kind)), "VmpoolError")
    return [name, str(error).encode(errors="replace").decode(), vars(error)]


def from_wire(wire: list[Any]) -> VmpoolError:
    """Rebuilds the error that `to_wire` encoded."""
    name, message, attributes = wire
    error = _AMONG_NODES.get(name, VmpoolError)(message)
    vars(error).update(attributes)
    return error


def call_lost(why: str) -> CallLost:
    """Returns the error for a call that may or may not have run."""
    return CallLost(f"{why}. The call may have run, and was not run again. Check before you repeat it.")


def going_away(how: str) -> AtCapacity:
    """Returns the error of a daemon that is `draining`, `stopping` or `restarting`."""
    return AtCapacity(f"The daemon is {how}. Try again once it is back, or use another host.", 5, how)


def host_error(cause: OSError, doing: str) -> HostError:
    """Words a failed system call for an operator, with the remedy where there is a usual one."""
    where = f" ({printable(str(cause.filename))})" if cause.filename else ""
    if cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(f"Cannot {doing}", where)
    remedy = " Run this as root." if cause.errno in (errno.EACCES, errno.EPERM) else ""
    return HostError(f"Cannot {doing}: {cause.strerror or cause}{where}.{remedy}")


def disk_full(failure: str, detail: str) -> HostError:
    """Returns the error for a full disk, with its remedy."""
    return DiskFull(
        f"{failure}: the disk is full{detail}. Free some space, or move the state directory with "
        "VMPOOL_HOME and the image cache with VMPOOL_CACHE."
    )
