"""Holds tenants' templates and volumes, and the work of making them, to the quota and to the disk."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from vmpool import limits
from vmpool.errors import BadRequest, StorageQuotaFull, disk_full
from vmpool.host.programs import find_program
from vmpool.images.tenant_images import ImageKey
from vmpool.service.admission import Resources
from vmpool.service.caches import Caches
from vmpool.service.lifecycle.save_queue import FreeStorage
from vmpool.service.peers import Peers
from vmpool.service.state import LocalState
from vmpool.text import size

_WORKING_QUOTAS = 4
"""An image is there as a tar file, as a tree and packed, beside its base."""
_WORKING_SPARE_BYTES = 64 << 20
_LOOK_S = 0.2
_REST_PER_MEASURE = 10


@dataclass(frozen=True)
class BuildStorage:
    """Decides whether there is room for an image."""

    local: LocalState
    peers: Peers
    caches: Caches
    free_storage: FreeStorage

    def quota_bytes(self, tenant: str) -> int:
        """Returns all that a tenant may store."""
        return self.local.quotas.of(tenant).max_stored_mib << 20

    def room_for(self, key: ImageKey) -> int:
        """Returns how large an image may be, if the sandboxes that the daemon paused give way. Or raises."""
        own = self.peers.images.images_of(key.tenant)
        if key not in own and len(own) >= limits.MAX_TENANT_IMAGES:
            raise BadRequest(f"You have {limits.MAX_TENANT_IMAGES} templates and volumes, the limit.")
        room = self.local.sandboxes.evictable_bytes[key.tenant] - self._excess_bytes(key, "", 0)
        if room <= 0:
            raise self.refusal(key, 0)
        return room

    def make_fit(self, key: ImageKey, file: str, image_bytes: int) -> None:
        """Makes room in the quota for an image, or raises."""
        excess_bytes = self._excess_bytes(key, file, image_bytes)
        if excess_bytes > 0 and not self.free_storage(excess_bytes, key.tenant):
            raise self.refusal(key, max(0, image_bytes - excess_bytes))

    def refusal(self, key: ImageKey, room: int) -> StorageQuotaFull:
        """Returns the error for an image that does not fit."""
        return StorageQuotaFull(
            f"The {key.kind} `{key.name}` is larger than the {size(room)} that is left of your quota of "
            f"{size(self.quota_bytes(key.tenant))} (max_stored_mib). Remove a template, a volume or a "
            "snapshot, or kill a sandbox that still uses a removed one."
        )

    async def check_disk(self, key: ImageKey) -> None:
        """Raises if the disk has no more than is promised to sandboxes, even without the caches."""
        if self._disk_is_short() and (pruning := self.caches.make_room()):
            await asyncio.wait([pruning])
        if self._disk_is_short():
            raise disk_full(f"Cannot make the {key.kind} `{key.name}`", "")

    async def watch(self, key: ImageKey) -> None:
        """Raises once the disk is short, or a tenant's files take far more than any image that would fit."""
        directory = self.local.tenant_images.directory_of(key.tenant)
        most_bytes = _WORKING_QUOTAS * self.quota_bytes(key.tenant) + _WORKING_SPARE_BYTES
        began = time.monotonic()
        while await _measure(directory) <= most_bytes:
            # A large tree is slow to measure, and is measured less often.
            next_at = time.monotonic() + _REST_PER_MEASURE * (time.monotonic() - began)
            while True:
                await asyncio.sleep(_LOOK_S)
                await self.check_disk(key)
                if (began := time.monotonic()) >= next_at:
                    break
        raise StorageQuotaFull(
            f"While the {key.kind} `{key.name}` was being made, your files grew past {_WORKING_QUOTAS} times "
            f"your quota of {size(self.quota_bytes(key.tenant))} (max_stored_mib)."
        )

    def _disk_is_short(self) -> bool:
        self.local.admission.measure()
        return self.local.admission.disk_shortfall_mib(Resources()) > 0

    def _excess_bytes(self, key: ImageKey, file: str, image_bytes: int) -> int:
        """Returns by how much a tenant would pass its quota, with this image in the place of any older."""
        self.caches.count_retained_images()
        before = self.peers.images.images_of(key.tenant)
        after = {image.file: image.size for other, image in before.items() if other != key}
        after[file] = image_bytes
        change = sum(after.values()) - self.peers.images.stored_bytes(key.tenant)
        return self.local.quotas.excess_bytes(key.tenant, self.peers.stored_bytes(key.tenant) + change)


async def _measure(directory: Path) -> int:
    # In another process, which does not hold up the daemon's interpreter.
    argv = (find_program("du"), "--summarize", "--one-file-system", "--block-size=1", directory)
    process = await asyncio.create_subprocess_exec(
        *argv, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.DEVNULL
    )
    return int((await process.communicate())[0].split()[0])
