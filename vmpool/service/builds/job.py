"""Defines what the daemon holds for one template or volume while that is being made."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from vmpool.images.tenant_images import ImageKey, Pin
from vmpool.service.caller import Caller
from vmpool.service.sandboxes.sandbox import Sandbox

Emit = Callable[[str, bytes], Awaitable[None] | None]
"""Takes a piece of output. It gives something to await while its reader is behind."""


async def pass_on(emit: Emit, stream: str, data: bytes) -> None:
    """Gives a piece of output to its reader, and waits while that is behind."""
    if (behind := emit(stream, data)) is not None:
        await behind


@dataclass(frozen=True)
class BuildSettings:
    """Says where a template's steps run, and at what size."""

    pool: str
    step_sizes: dict[str, int]
    min_sizes: dict[str, int] = field(default_factory=dict)
    """Those that the template's own sandboxes are to have at least."""
    wants_sudo: bool = False


@dataclass(eq=False)
class Job:
    """A job lasts from the first upload to the stored record."""

    id: str
    caller: Caller
    key: ImageKey
    scratch: Path
    pin: Pin
    settings: BuildSettings | None
    """None for a volume."""
    archives: dict[str, Path] = field(default_factory=dict)
    """The uploads, by the folder that each one fills."""
    uploaded_bytes: int = 0
    worker_pid: int | None = None
    sandboxes: list[Sandbox] = field(default_factory=list)
