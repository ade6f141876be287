"""Runs untrusted code in warm sandboxes. Start with `Client` or `AsyncClient`.

The names in `__all__` are the whole public interface. Every submodule is internal, but for `integrations`.
"""

from typing import TYPE_CHECKING

from vmpool.client.blocking import Client, Job, Sandbox, Watch
from vmpool.client.programs import Program
from vmpool.client.results import (
    CellError,
    CellResult,
    CommandResult,
    FileEvent,
    FileInfo,
    JobOutput,
    Output,
    ProgramResult,
    SnapshotInfo,
    TemplateInfo,
    Usage,
    VolumeInfo,
)
from vmpool.errors import (
    AtCapacity,
    BadRequest,
    CallInterrupted,
    CallLost,
    DaemonUnavailable,
    FileError,
    HostError,
    NotAllowed,
    SandboxGone,
    VmpoolError,
)

if TYPE_CHECKING:
    from vmpool.client.awaitable import AsyncClient, AsyncJob, AsyncSandbox, AsyncWatch

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "AsyncSandbox",
    "AsyncWatch",
    "AtCapacity",
    "BadRequest",
    "CallInterrupted",
    "CallLost",
    "CellError",
    "CellResult",
    "Client",
    "CommandResult",
    "DaemonUnavailable",
    "FileError",
    "FileEvent",
    "FileInfo",
    "HostError",
    "Job",
    "JobOutput",
    "NotAllowed",
    "Output",
    "Program",
    "ProgramResult",
    "Sandbox",
    "SandboxGone",
    "SnapshotInfo",
    "TemplateInfo",
    "Usage",
    "VmpoolError",
    "VolumeInfo",
    "Watch",
]


def __getattr__(name: str) -> object:
    # Importing asyncio would double the start-up time of `vmpool run`.
    if name in __all__:
        from vmpool.client import awaitable

        return getattr(awaitable, name)
    raise AttributeError(f"module 'vmpool' has no attribute {name!r}")
