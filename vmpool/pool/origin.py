"""What a machine was made from: all that it takes to save it, and to run it again after any upgrade."""

import dataclasses
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from vmpool import __version__
from vmpool.images.templates import Template
from vmpool.runtimes.interface import MachineSpec, Runtime
from vmpool.runtimes.selection import RUNTIMES
from vmpool.saved.kept import Kept, Part

_IMAGES = ("template", "agent")
_SIZES = ("vcpus", "memory_mib", "disk_mib", "max_processes", "containers")


@dataclass(frozen=True)
class Origin:
    """It is stored in machines' records and in manifests."""

    runtime: str
    runtime_version: str
    parts: dict[str, Part]
    sizes: dict[str, Any]
    template: dict[str, Any]
    """Its name, and its user, directory and variables."""
    versions: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, runtime: Runtime, spec: MachineSpec, name: str, template: Template) -> "Origin":
        files = {
            **runtime.programs,
            "template": spec.template_image,
            "agent": spec.agent_dir / runtime.capabilities.agent_file,
        }
        built_on = time.strftime("%Y-%m-%d", time.gmtime(spec.template_image.stat().st_mtime))
        return cls(
            runtime.name,
            runtime.version,
            {role: Part.of(path) for role, path in files.items()},
            {key: getattr(spec, key) for key in _SIZES},
            {"name": name, "user": template.user, "workdir": template.workdir, "env": template.env},
            {**runtime.versions, "agent": __version__, "image": built_on},
        )

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Origin":
        parts: dict[str, Any] = {"parts": {role: Part(**part) for role, part in fields["parts"].items()}}
        return cls(**fields | parts)

    def as_fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def programs(self) -> dict[str, Part]:
        return {role: part for role, part in self.parts.items() if role not in _IMAGES}

    def spec(self, kept: Kept) -> MachineSpec:
        template, agent = (kept.locate(self.parts[role]) for role in _IMAGES)
        return MachineSpec(template, agent.parent, **self.sizes)

    def open_runtime(self, kept: Kept) -> Runtime:
        """Blocks the first time."""
        return _open(self.runtime, tuple((role, kept.locate(part)) for role, part in self.programs.items()))


def versions_in(origin: dict[str, Any]) -> dict[str, str]:
    return {origin["runtime"]: origin["runtime_version"], **origin.get("versions", {})}


def host_disk_mib(origin: dict[str, Any]) -> int:
    """What a machine may write to the state directory."""
    return int(origin["sizes"]["disk_mib"]) if RUNTIMES[origin["runtime"]].capabilities.has_disk else 0


@lru_cache(16)
def _open(name: str, programs: tuple[tuple[str, Path], ...]) -> Runtime:
    return RUNTIMES[name](dict(programs))
