"""Decides which template and size a claim gets, within what its pool allows."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from vmpool.config import PoolConfig
from vmpool.errors import BadRequest, NotFound
from vmpool.images.templates import Template
from vmpool.saved.origin import Origin

SIZES = ("vcpus", "memory_mib", "disk_mib")


class Mount(NamedTuple):
    """Puts a volume at a path in the guest."""

    path: str
    volume: str
    image: Path


@dataclass(frozen=True)
class TenantParts:
    """Holds what a variant takes from its tenant."""

    template: Template | None = None
    """None stands for the operator's template of the variant's name."""
    mounts: tuple[Mount, ...] = ()
    """Sorted by path."""

    @property
    def images(self) -> list[Path]:
        of_volumes = [mount.image for mount in self.mounts]
        return [Path(self.template.image), *of_volumes] if self.template else of_volumes


NO_PARTS = TenantParts()


@dataclass(frozen=True)
class Variant:
    """A variant is a pool with another template, size or volumes.

    It has the pool's runtime, network and secrets.
    """

    pool: str
    template: str
    vcpus: int
    memory_mib: int
    disk_mib: int
    parts: TenantParts = NO_PARTS

    @property
    def sizes(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in SIZES}

    def config_from(self, pool: PoolConfig, runtime: str) -> PoolConfig:
        """Returns its pool's settings as they apply to it. It keeps no clone ready until claims miss."""
        own = {"template": self.template, "runtime": runtime, "min_ready": 0}
        return pool.model_copy(update=own | self.sizes)

    def resize(self, origin: Origin) -> Origin:
        """Returns the origin of its pool's clones with this one's sizes, to tell what a clone would take."""
        return replace(origin, sizes=replace(origin.sizes, **self.sizes))


def ceiling(pool: PoolConfig, size: str) -> int:
    """Returns the most of one of `SIZES` that a pool gives a sandbox."""
    return int(getattr(pool, f"max_{size}") or getattr(pool, size))


def offers(pool: PoolConfig, template: str, is_admin: bool) -> bool:
    """Tells whether a caller may name a template. The operator's templates may hold what not all may see."""
    return (
        is_admin or template == pool.template or any(fnmatchcase(template, each) for each in pool.templates)
    )


def choose_variant(
    name: str,
    pool: PoolConfig,
    template: str | None,
    sizes: dict[str, int],
    is_admin: bool,
    parts: TenantParts,
) -> Variant | None:
    """Returns the variant that a caller asks for, or None if the pool's own clones are just that."""
    own = Variant(name, pool.template, pool.vcpus, pool.memory_mib, pool.disk_mib)
    wanted = Variant(name, template or pool.template, **(own.sizes | sizes), parts=parts)
    if not (parts.template or offers(pool, wanted.template, is_admin)):
        raise no_template(name, wanted.template)
    check_sizes(name, pool, sizes)
    return None if wanted == own else wanted


def check_sizes(name: str, pool: PoolConfig, sizes: dict[str, int]) -> None:
    """Raises if a size is above a pool's ceiling."""
    for size, amount in sizes.items():
        if amount > (most := ceiling(pool, size)):
            raise BadRequest(
                f"{size} may be at most {most} in the pool `{name}`, and not {amount}. "
                f"The operator can raise pools.{name}.max_{size}."
            )


def no_template(pool: str, template: str) -> NotFound:
    """Returns the error for a template that is absent or not offered, which must look the same."""
    return NotFound(
        f"The pool `{pool}` has no template `{template}`, and neither has your tenant. Build it with "
        f"`build_template`, or have the operator offer one in pools.{pool}.templates."
    )
