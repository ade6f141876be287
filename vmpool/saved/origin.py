"""Records what a machine was made from: all that it takes to save it, and to run it after any upgrade."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from vmpool import __version__
from vmpool.images.templates import Template
from vmpool.runtimes.interface import Capabilities, MachineSpec, Runtime
from vmpool.runtimes.selection import RUNTIMES
from vmpool.saved.artifacts import ArtifactRef, ArtifactStore

_IMAGES = ("template", "agent")
_VOLUME = "volume:"
"""Begins a volume's role, which ends with its path in the guest."""


def volume_parts(volumes: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """Returns the images of a machine's volumes, by role."""
    return {_VOLUME + path: image for path, image in volumes}


@dataclass(frozen=True)
class Sizes:
    """Holds a machine's resources, as `MachineSpec` has them."""

    vcpus: int
    memory_mib: int
    disk_mib: int
    max_processes: int
    containers: bool


@dataclass(frozen=True)
class TemplateInfo:
    """Holds what the agent needs to know of its template."""

    name: str
    user: str
    workdir: str | None
    env: dict[str, str]


@dataclass(frozen=True)
class Origin:
    """Describes a machine's runtime, images and size. Its fields are keys in records and manifests."""

    runtime: str
    runtime_version: str
    parts: dict[str, ArtifactRef]
    """By role: the runtime's programs, the template's image, the agent and the volumes."""
    sizes: Sizes
    template: TemplateInfo
    versions: dict[str, str] = field(default_factory=dict)
    volumes: dict[str, str] = field(default_factory=dict)
    """Each volume's name, by its path in the guest."""
    tenant_made: bool = False
    """Whether the template is a tenant's, whose name says nothing of the operator's templates."""

    @classmethod
    def of(cls, runtime: Runtime, spec: MachineSpec, name: str, template: Template) -> "Origin":
        """Describes the machines that would now start from a template. Blocks."""
        agent = spec.agent_dir / runtime.capabilities.agent_file
        files = {
            **runtime.programs,
            "template": spec.template_image,
            "agent": agent,
            **volume_parts(spec.volumes),
        }
        built_on = time.strftime("%Y-%m-%d", time.gmtime(spec.template_image.stat().st_mtime))
        return cls(
            runtime.name,
            runtime.version,
            {role: ArtifactRef.of(path) for role, path in files.items()},
            Sizes(spec.vcpus, spec.memory_mib, spec.disk_mib, spec.max_processes, spec.containers),
            TemplateInfo(name, template.user, template.workdir, template.env),
            {**runtime.versions, "agent": __version__, "image": built_on},
        )

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Origin":
        """Reads what `dataclasses.asdict` gave."""
        parts = {role: ArtifactRef(**part) for role, part in fields["parts"].items()}
        sizes, template = Sizes(**fields["sizes"]), TemplateInfo(**fields["template"])
        return replace(cls(**fields), parts=parts, sizes=sizes, template=template)

    @property
    def capabilities(self) -> Capabilities:
        return RUNTIMES[self.runtime].capabilities

    @property
    def programs(self) -> dict[str, ArtifactRef]:
        images = (*_IMAGES, *(_VOLUME + path for path in self.volumes))
        return {role: part for role, part in self.parts.items() if role not in images}

    @property
    def volume_images(self) -> dict[str, ArtifactRef]:
        """Gives each volume's image by its path in the guest, in the order of the drives."""
        return {path: self.parts[_VOLUME + path] for path in sorted(self.volumes)}

    @property
    def tenants_images(self) -> list[ArtifactRef]:
        """Gives the parts that a tenant made."""
        return [*self.volume_images.values(), *([self.parts["template"]] if self.tenant_made else [])]

    @property
    def all_versions(self) -> dict[str, str]:
        return {self.runtime: self.runtime_version, **self.versions}

    @property
    def host_disk_mib(self) -> int:
        """Gives how much the machine may write to the state directory."""
        return self.sizes.disk_mib if self.capabilities.has_disk else 0

    def spec(self, artifacts: ArtifactStore) -> MachineSpec:
        """Returns the machine's description, with the paths at which its images now are."""
        template, agent = (artifacts.locate(self.parts[role]) for role in _IMAGES)
        volumes = tuple((path, artifacts.locate(part)) for path, part in self.volume_images.items())
        return MachineSpec(template, agent.parent, **asdict(self.sizes), volumes=volumes)

    def open_runtime(self, artifacts: ArtifactStore) -> Runtime:
        """Returns the very version of the runtime that the machine began with. Blocks the first time."""
        programs = tuple((role, artifacts.locate(part)) for role, part in self.programs.items())
        return _open(RUNTIMES[self.runtime], programs)


@lru_cache(16)
def _open(runtime_type: type[Runtime], programs: tuple[tuple[str, Path], ...]) -> Runtime:
    return runtime_type(dict(programs))
