"""Words the service's errors as the statuses from which E2B's SDKs pick their exceptions."""

import errno
import math

from vmpool.errors import (
    AtCapacity,
    BadRequest,
    CallInterrupted,
    DaemonUnavailable,
    FileError,
    NoSuchUser,
    NotAllowed,
    NotFound,
    SandboxGone,
    VmpoolError,
)

_NO_RETRY = {"should-retry": "false"}
_FILE_STATUSES = {
    errno.ENOENT: 404,
    errno.EEXIST: 409,
    errno.ETIMEDOUT: 504,
    errno.EIO: 500,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), 403),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), 507),
}


class Failure(Exception):
    """Carries the status, the message and the headers of an error's answer."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        self.status = status
        self.message = message
        self.headers = headers or {}


def unsupported(what: str, instead: str) -> Failure:
    """Returns a 501 for a feature that vmpool lacks, with what to use instead."""
    return Failure(501, f"vmpool does not have E2B's {what}. {instead}")


def _retry_after(error: AtCapacity) -> dict[str, str]:
    return {"retry-after": str(math.ceil(error.retry_after_s))}


def of_control(error: VmpoolError) -> Failure:
    """Words an error of a control route."""
    match error:
        case AtCapacity():
            return Failure(429 if error.reason in ("rate", "quota") else 503, str(error), _retry_after(error))
        # The SDKs replace the message of a 404 with their own.
        case NotAllowed() | SandboxGone(reason="quarantined"):
            return Failure(403, str(error))
        case NotFound() | SandboxGone():
            return Failure(404, str(error))
        case BadRequest():
            return Failure(400, str(error))
    return Failure(500, str(error))


def of_sandbox(error: VmpoolError) -> Failure:
    """Words an error of a sandbox's own route. The SDKs look for some of these words."""
    match error:
        case SandboxGone(reason="paused") | CallInterrupted():
            return Failure(502, f"The sandbox was not found running. {error}", _NO_RETRY)
        case SandboxGone():
            words = "The sandbox was not found: the sandbox was killed or reached its end of life."
            return Failure(502, f"{words} {error}", _NO_RETRY)
        case DaemonUnavailable():
            return Failure(502, str(error), _NO_RETRY)
        case FileError():
            return Failure(_FILE_STATUSES.get(error.errno, 400), str(error), _NO_RETRY)
        case NotAllowed() | NoSuchUser():
            return Failure(401, str(error))
    return of_control(error)
