"""Defines what a template is, and finds the built-in ones and the operator's own."""

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from vmpool.errors import HostError
from vmpool.host.files import flush_directory
from vmpool.images import rootfs
from vmpool.text import printable

RECORD_VERSION = 2

_BUILT_IN: dict[str, dict[str, Any]] = {
    "python": {},
    "data": {},
    "docker": {
        "containers": True,
        "start": "start-docker",
        "start_user": "root",
        "start_once": True,
        "ready": "docker version",
    },
}
BUILT_IN = tuple(_BUILT_IN)


@dataclass(frozen=True)
class Template:
    """Describes what a sandbox starts from: an image, and how to run it."""

    image: str
    """The path of its EROFS image."""
    user: str = "user"
    workdir: str | None = None
    """None stands for the user's home."""
    env: dict[str, str] = field(default_factory=dict, hash=False)
    start: str | None = None
    start_user: str | None = None
    start_once: bool = False
    """Whether the start command runs before the snapshot, and not in each clone. Since version 2."""
    ready: str | None = None
    warm_up: str | None = None
    containers: bool = False
    """Whether root in the guest may make containers."""
    source: str = "built in"
    saved_at: float = field(default=0, compare=False, repr=False)

    @classmethod
    def bare(cls, image: str) -> "Template":
        """Returns a template that only runs an image, as root."""
        return cls(image, user="root", workdir="/")


class Templates:
    """Finds and stores templates. The operator's own are records beside a directory of images."""

    def __init__(self, state_dir: Path) -> None:
        self.directory = state_dir / "templates"
        self.images = self.directory / "images"

    def own_names(self) -> list[str]:
        """Returns the names of the operator's templates, sorted."""
        return sorted(path.stem for path in self.directory.glob("*.json"))

    def has(self, name: str) -> bool:
        """Tells whether a template is built in, or is stored here."""
        return name in _BUILT_IN or ("/" not in name and os.path.isfile(self._record(name)))

    def find(self, name: str) -> Template:
        """Returns a template by name, or raises if it is missing or damaged."""
        if name in _BUILT_IN:
            image = rootfs.template_image(name).require() / rootfs.IMAGE
            return Template(str(image), warm_up=rootfs.warm_up(name), **_BUILT_IN[name])
        path = self._record(name)
        try:
            return self.from_record(json.loads(path.read_bytes()), str(path))
        except FileNotFoundError:
            raise HostError(
                f"There is no template `{printable(name, 64)}`. Build it with `vmpool template build`, "
                f"or use one of: {', '.join([*BUILT_IN, *self.own_names()])}."
            ) from None
        except (ValueError, TypeError, KeyError):
            raise HostError(f"{path} is damaged. Build the template again.") from None

    def from_record(self, record: dict[str, Any], where: str) -> Template:
        """Parses a stored record. `where` names its source in an error."""
        fields = dict(record)
        if fields.pop("version") > RECORD_VERSION:
            raise HostError(f"{where} was written by a newer vmpool. Upgrade this one.")
        fields["image"] = str(self.images / os.path.basename(fields["image"]))
        return Template(**fields)

    def as_record(self, template: Template) -> dict[str, Any]:
        """Returns a template as it is stored, with only the name of its image."""
        return {"version": RECORD_VERSION, **asdict(template), "image": os.path.basename(template.image)}

    def changed_at(self, name: str) -> float:
        """Returns when it was last saved or removed, or -1. In a cluster the latest change wins."""
        with suppress(HostError):
            return self.find(name).saved_at
        with suppress(FileNotFoundError, ValueError):
            return float(self._removal(name).read_text())
        return -1

    def removed_names(self) -> list[str]:
        """Returns the names of the templates that were removed."""
        return [path.stem for path in self.directory.glob("*.removed")]

    def save(self, name: str, template: Template, at: float | None = None) -> None:
        """Stores a template's record in one step, as changed at `at` or now."""
        fresh = self._record(name).with_suffix(".new")
        with fresh.open("w") as file:
            json.dump(self.as_record(replace(template, saved_at=at or self._now(name))), file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        fresh.rename(self._record(name))
        self._removal(name).unlink(missing_ok=True)
        flush_directory(self.directory)

    def remove(self, name: str, at: float | None = None) -> None:
        """Removes a template's record, and notes when. Its image stays."""
        self._removal(name).write_text(repr(at or self._now(name)))
        self._record(name).unlink(missing_ok=True)

    def _now(self, name: str) -> float:
        """Returns a time after the template's last change.

        The last change may have come from a host whose clock is ahead.
        """
        return max(time.time(), self.changed_at(name) + 0.001)

    def _removal(self, name: str) -> Path:
        return self.directory / f"{name}.removed"

    def _record(self, name: str) -> Path:
        return self.directory / f"{name}.json"
