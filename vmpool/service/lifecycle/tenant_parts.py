"""Finds the templates and volumes that a caller names. A tenant's own come before the operator's."""

from dataclasses import dataclass
from pathlib import Path

from vmpool.errors import NotFound
from vmpool.images.templates import BUILT_IN, Template, Templates
from vmpool.images.tenant_images import ImageKey, Kind, Pin, TenantImage
from vmpool.pool.variants import Mount, no_template, offers
from vmpool.service.caller import Caller
from vmpool.service.peers import Peers
from vmpool.service.state import LocalState
from vmpool.text import printable


def no_such_image(kind: Kind, name: str) -> NotFound:
    """Returns the error for a name that is unknown, or is another tenant's."""
    return NotFound(f"You have no {kind} `{printable(name, 130)}`. `list_{kind}s` shows those that you have.")


@dataclass(frozen=True)
class PartFinder:
    """Resolves names, and brings what they stand for to this node."""

    local: LocalState
    peers: Peers

    async def own_template(self, caller: Caller, name: str | None, pin: Pin) -> TenantImage | None:
        """Returns the tenant's template of this name, if it has one."""
        return None if name is None or name in BUILT_IN else await self._obtain(caller, "template", name, pin)

    async def mounts(self, caller: Caller, volumes: dict[str, str], pin: Pin) -> tuple[Mount, ...]:
        """Returns the tenant's volumes at their paths, or raises if it lacks one."""
        found = []
        for path, name in sorted(volumes.items()):
            if not (volume := await self._obtain(caller, "volume", name, pin)):
                raise no_such_image("volume", name)
            found.append(Mount(path, name, self.local.tenant_images.path_of(volume)))
        return tuple(found)

    async def require_operators(self, pool: str, name: str) -> None:
        """Raises unless the operator has this template, on any node."""
        templates = Templates(self.local.state_dir)
        if not templates.has(name):
            await self.peers.fetch_templates([name])
            if not templates.has(name):
                raise no_template(pool, name)

    async def find_template(self, caller: Caller, pool: str, name: str, pin: Pin) -> Template:
        """Returns any template that a caller could start in a pool. The empty name is the pool's own."""
        if own := await self.own_template(caller, name, pin):
            return self.local.tenant_images.template_of(own)
        config = self.local.config.now.pools.get(pool)
        if not (config and offers(config, name := name or config.template, caller.admin)):
            raise no_template(pool, printable(name, 64))
        await self.require_operators(pool, printable(name, 65))
        template = Templates(self.local.state_dir).find(name)
        pin(Path(template.image))
        return template

    async def _obtain(self, caller: Caller, kind: Kind, name: str, pin: Pin) -> TenantImage | None:
        # An end user's token must not open all of its tenant's data.
        if caller.is_scoped:
            return None
        if image := await self.peers.images.obtain(ImageKey(caller.tenant, kind, name)):
            pin(self.local.tenant_images.path_of(image))
        return image
