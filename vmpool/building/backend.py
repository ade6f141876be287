"""Defines what a build needs of its surroundings, which differ for the operator and for a tenant."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from vmpool import Sandbox
from vmpool.building.registries import Registries
from vmpool.images.templates import Template


class Backend(Protocol):
    """Gives a build its cache, its base images and its sandboxes."""

    scratch: Path
    """A directory that is deleted after the build."""
    step_timeout_s: float

    def cached(self, key: str) -> Path | None:
        """Returns the image or the layer that was stored under a key, if it is still there."""

    def store(self, key: str, file: Path) -> Path:
        """Moves a file from `scratch` into the cache, and returns its new path."""

    def holds(self, image: Path) -> bool:
        """Tells whether an image is in the store that the built template will go to."""

    def find_template(self, name: str) -> Template:
        """Returns a template that the build may start from, or raises."""

    def pulling(self, reference: str) -> AbstractContextManager[Registries]:
        """Gives the settings with which to pull an image during the block."""

    def sandbox(self, image: str) -> AbstractContextManager[Sandbox]:
        """Gives a sandbox of a bare image: with no start command, and root as its user."""

    def try_out(self, name: str, template: Template) -> None:
        """Starts a template once, and raises if that fails."""
