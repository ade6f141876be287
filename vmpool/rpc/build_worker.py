"""Defines what passes between the daemon and the process that makes a tenant's template or volume.

The daemon writes one `Order` as JSON to the worker's input. The worker writes frames as in `wire`:
[EVENT, stream, data]..., then [RESULT, the template's fields or the volume's image] or [ERROR, error].
For all else it makes calls on the daemon's socket, with the order's token.
"""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict


class GivenInstruction(NamedTuple):
    """Holds an instruction that came from no Containerfile, and so may have line breaks in its text."""

    location: str
    keyword: str
    text: str
    flags: list[tuple[str, str]]


class Recipe(BaseModel):
    """Says how to build a template."""

    model_config = ConfigDict(frozen=True)

    containerfile: str = ""
    instructions: list[GivenInstruction] | None = None
    """These take the place of a Containerfile."""
    build_args: dict[str, str] = {}
    logins: dict[str, tuple[str, str]] = {}
    """A user and a password, by registry. `*` stands for any."""
    start: str | None = None
    ready: str | None = None
    no_cache: bool = False


class Order(BaseModel):
    """Tells a worker what to make."""

    name: str
    recipe: Recipe | None
    """None asks for a volume."""
    archives: dict[str, str]
    """The uploaded tar files, by the folder of the context that each one fills."""
    most_bytes: int
    """What the archives' files may take."""
    scratch: str
    images: str
    """The directory of the tenant's images."""
    url: str
    token: str
    timeout_s: float
    trusted_pem: str
    """The authorities to trust for registries, beside the host's."""
