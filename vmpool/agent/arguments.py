"""Types the arguments of the agent's operations that run users' code."""

from typing import Literal, TypedDict


class Work(TypedDict, total=False):
    """Describes a cell or a command. Its source leads the operation's input."""

    kind: Literal["cell", "command"]
    """Only a job has it. Otherwise it is the operation's name."""
    timeout_s: float
    source_bytes: int
    env: dict[str, str]
    """For this work alone."""
    sandbox_env: dict[str, str]
    keep_bytes: int
    """Of each stream."""
    stream: bool
    """Whether all output is sent as it comes. Otherwise the agent makes the excerpt."""
    save: bool
    """Whether a stream that was cut is kept whole in a file."""

    # Of a cell.
    language: str
    context: str | None
    must_exist: bool
    image_bytes: int | None
    extracts: bool
    json: bool

    # Of a command.
    cwd: bytes | None
    user: str | None
    terminal: list[int] | None
    stdin: bool
