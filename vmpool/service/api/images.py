"""Serves the methods that make, list and remove a tenant's templates and volumes."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from vmpool.client.text_files import as_text
from vmpool.errors import NotAllowed
from vmpool.images.tenant_images import ImageKey, Kind, TenantImage
from vmpool.rpc import image_requests, requests
from vmpool.rpc.build_worker import Recipe
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method, Route
from vmpool.service.builds.manager import BuildManager, check_may_build
from vmpool.service.caches import Caches
from vmpool.service.lifecycle.create import SandboxFactory
from vmpool.service.lifecycle.tenant_parts import no_such_image
from vmpool.service.peers import Peers


@dataclass(frozen=True)
class ImageHandlers:
    """Serves the methods on tenants' images. Any node can, since their records are shared."""

    builds: BuildManager
    factory: SandboxFactory
    peers: Peers
    caches: Caches

    @Method("template.build", who="tenant", route=Route.HERE, idempotent=False, uploads=True)
    async def build(self, context: Context, request: image_requests.BuildTemplate) -> dict[str, Any]:
        """Builds a Containerfile, with the upload as its context."""
        assert context.upload
        check_may_build(context.caller)
        pool = self.factory.pool_name(context.caller, request.pool)
        sizes = request.model_dump(include={"memory_mib", "disk_mib"}, exclude_none=True)
        settings = self.builds.settings_for(context.caller.tenant, pool, sizes, {})
        options = {"build_args", *image_requests.Building.model_fields}
        recipe = Recipe(
            containerfile=as_text(request.containerfile, "Containerfile"),
            **request.model_dump(include=options, exclude_none=True),
        )
        async with self.builds.open(context.caller, "template", request.name, settings) as job:
            await self.builds.receive(job, "", context.upload)
            return _describe(await self.builds.run(job, recipe, partial(_pass_on, context, request.stream)))

    @Method("volume.create", who="tenant", route=Route.HERE, idempotent=False, uploads=True)
    async def create_volume(self, context: Context, request: image_requests.OnImage) -> dict[str, Any]:
        """Makes a volume of the uploaded tar file."""
        assert context.upload
        async with self.builds.open(context.caller, "volume", request.name, None) as job:
            await self.builds.receive(job, "", context.upload)
            return _describe(await self.builds.run(job, None, lambda *_: None))

    @Method("volume.list", who="tenant", audit=Audit.IF_FAILED)
    @Method("template.list", who="tenant", audit=Audit.IF_FAILED)
    async def list_all(self, context: Context, request: requests.Filter) -> list[dict[str, Any]]:
        """Lists the caller's templates or volumes by name. An admin gets every tenant's."""
        caller, kind, catalog = context.caller, _kind_of(context), self.peers.images
        if not (caller.may_list or caller.may_build):
            raise NotAllowed(f"This token may not list {kind}s. One made with `--allow-list` may.")
        await catalog.catch_up()
        found = catalog.images_of(None if caller.admin else caller.tenant)
        wanted = (key for key in found if key.kind == kind and request.matches(key.tenant, {}))
        return [_describe(found[key]) for key in sorted(wanted)]

    @Method("volume.remove", who="tenant", audit=Audit.BEST_EFFORT, idempotent=False)
    @Method("template.remove", who="tenant", audit=Audit.BEST_EFFORT, idempotent=False)
    async def remove(self, context: Context, request: image_requests.OnOwnedImage) -> None:
        """Removes a template or a volume. The sandboxes and snapshots that have it keep it."""
        check_may_build(context.caller)
        await self.peers.images.remove(image := await self._find(context, request.name))
        await self.caches.tidy_tenant(image.tenant)

    async def _find(self, context: Context, name: str) -> TenantImage:
        caller, kind = context.caller, _kind_of(context)
        tenant, _, own_name = name.rpartition("/") if caller.admin else ("", "", name)
        key = ImageKey(tenant or caller.tenant, kind, own_name)
        if not (image := await self.peers.images.look_up(key)):
            raise no_such_image(kind, name)
        return image


def _kind_of(context: Context) -> Kind:
    return "volume" if context.method.startswith("volume.") else "template"


def _pass_on(context: Context, is_wanted: bool, stream: str, data: bytes) -> Any:
    context.call_id.position += len(data)
    return context.emit(stream, data) if is_wanted else None


def _describe(image: TenantImage) -> dict[str, Any]:
    return {"name": image.name, "tenant": image.tenant, "size": image.size, "created_at": image.saved_at}
