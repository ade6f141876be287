"""Finds tenants' templates and volumes. A cluster extends this with those of other nodes."""

import time
from collections import Counter

from vmpool.images.tenant_images import ImageKey, TenantImage, TenantImageStore, total_bytes


class ImageCatalog:
    """Knows the tenants' images of a single host, which are those in its store."""

    def __init__(self, store: TenantImageStore) -> None:
        self.store = store
        self.retained_bytes = Counter[str]()
        """By tenant, the images that were removed or replaced, and that its sandboxes or snapshots keep."""

    def images_of(self, tenant: str | None) -> dict[ImageKey, TenantImage]:
        """Returns a tenant's templates and volumes, or with None all. Their files may be on other nodes."""
        if tenant is None:
            return {image.key: image for image in self.store}
        return dict(self.store.by_tenant.get(tenant, {}))

    def stored_bytes(self, tenant: str) -> int:
        """Adds up a tenant's images."""
        return total_bytes(self.images_of(tenant).values())

    def time_for_change(self, key: ImageKey) -> float:
        """Returns now, or a later time if the last change came from a host whose clock is ahead."""
        return max(time.time(), self._changed_at(key) + 0.001)

    async def catch_up(self) -> None:
        """Returns once this host knows of all that were made or removed so far."""

    async def look_up(self, key: ImageKey) -> TenantImage | None:
        """Returns a template or a volume as it now is. Its files may be on another node."""
        return self.store.get(key)

    async def obtain(self, key: ImageKey) -> TenantImage | None:
        """Returns a template or a volume with its image on this host."""
        return self.store.get(key)

    async def announce(self, image: TenantImage) -> None:
        """Lets the other nodes use an image that this one has just stored."""

    async def remove(self, image: TenantImage) -> None:
        """Removes a record from every node."""
        await self.store.remove(image)

    def _changed_at(self, key: ImageKey) -> float:
        return image.saved_at if (image := self.store.get(key)) else -1
