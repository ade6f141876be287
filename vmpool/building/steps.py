"""Defines the steps of a build. A Containerfile's instruction stands for none, one or several."""

from dataclasses import dataclass, field

from vmpool.images.templates import Template


@dataclass(frozen=True)
class Run:
    """This step runs a command, for RUN."""

    argv: list[str]
    env: dict[str, str]
    user: str
    workdir: str | None
    has_network: bool = True


@dataclass(frozen=True)
class MakeDirectory:
    """This step creates a directory, for WORKDIR and VOLUME."""

    path: str
    owner: str


@dataclass(frozen=True)
class Copy:
    """This step copies files from the context or from another image, for COPY, ADD and bind mounts."""

    patterns: list[str]
    destination: str
    source: Template | None
    """None stands for the context."""
    documents: dict[str, str] = field(default_factory=dict)
    owner: str | None = None
    mode: str | None = None
    """As chmod takes it."""
    opens_archives: bool = False


@dataclass(frozen=True)
class Mount:
    """This step sets aside what a mount of RUN covers. A build's sandbox may not make real mounts."""

    target: str
    is_tmpfs: bool


@dataclass(frozen=True)
class Unmount:
    """This step discards what is at the latest mount, and brings back what that covered."""


Step = Run | MakeDirectory | Copy | Mount | Unmount
