"""Takes each job from its uploads, through its turn with a worker, to a stored record."""

import asyncio
import copy
import os
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

from vmpool import ids, limits, paths
from vmpool.errors import AtCapacity, BadRequest, NotAllowed, VmpoolError, host_error
from vmpool.host.keyed_lock import KeyedLock
from vmpool.host.tasks import in_thread, logging_failure, uncancellable, until
from vmpool.images.templates import BUILT_IN
from vmpool.images.tenant_images import ImageKey, Kind, TenantImage
from vmpool.pool.variants import ceiling, check_sizes
from vmpool.rpc import requests
from vmpool.rpc.build_worker import Order, Recipe
from vmpool.rpc.image_requests import Definition
from vmpool.service.builds import worker_process
from vmpool.service.builds.job import BuildSettings, Emit, Job, pass_on
from vmpool.service.builds.storage import BuildStorage
from vmpool.service.caller import Caller
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.peers import Peers
from vmpool.service.sandboxes.sandbox import Cause
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.state import LocalState

_STEP_SIZES = {"vcpus": 2, "memory_mib": 2048, "disk_mib": 4096}
"""What steps get by default, as far as their pool allows."""
_WRITE_BYTES = 4 << 20
_RETRY_S = 5


def builds_per_tenant() -> int:
    """Gives how many workers a tenant may have at once. The host has one more, for the other tenants."""
    return max(2, len(os.sched_getaffinity(0)) // 2)


def check_may_build(caller: Caller) -> None:
    """Raises unless a caller may make and remove its tenant's templates and volumes."""
    if not (caller.may_build or caller.admin):
        raise NotAllowed("Making or removing a template or a volume needs a token made with `--allow-build`.")


@dataclass
class BuildManager:
    """Owns the jobs of this node."""

    local: LocalState
    peers: Peers
    sandboxes: SandboxManager
    gateway: GatewayClient
    storage: BuildStorage
    by_token: dict[str, Job] = field(default_factory=dict)
    """Those whose workers run, by the token that each was lent."""

    def __post_init__(self) -> None:
        self._jobs: set[Job] = set()
        self._slots = asyncio.Semaphore(builds_per_tenant() + 1)
        self._tenant_slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._same_name = KeyedLock()
        self._commits = KeyedLock()
        self._stopped = asyncio.Event()
        self._refusal: VmpoolError | None = None

    async def remove_leftovers(self) -> None:
        """Removes what the jobs of a daemon that died left behind."""
        for scratch in self.local.tenant_images.directory.glob("*/scratch/*"):
            await worker_process.remove_traces(scratch)

    async def stop(self, refusal: VmpoolError) -> None:
        """Fails the jobs, and returns once their workers have ended. Their cached steps stay."""
        self._refusal = refusal
        self._stopped.set()
        await until(lambda: not self.by_token)

    def settings_for(
        self,
        tenant: str,
        pool: str,
        step_sizes: dict[str, int],
        min_sizes: dict[str, int],
        wants_sudo: bool = False,
    ) -> BuildSettings:
        """Checks a build's sizes against its pool, and fills in those of its steps that were left out."""
        config = self.local.config.now.pools[pool]
        for sizes in (step_sizes, min_sizes):
            check_sizes(pool, config, sizes)
        usual = {
            size: max(getattr(config, size), min(amount, ceiling(config, size)))
            for size, amount in _STEP_SIZES.items()
        }
        # A default that could never be granted would make every build wait in vain.
        quota_mib = self.local.quotas.of(tenant).max_memory_mib or usual["memory_mib"]
        grantable_mib = min(usual["memory_mib"], quota_mib, self.local.admission.memory_budget_mib // 2)
        usual["memory_mib"] = max(config.memory_mib, grantable_mib)
        return BuildSettings(pool, usual | step_sizes, min_sizes, wants_sudo)

    @asynccontextmanager
    async def open(
        self, caller: Caller, kind: Kind, name: str, settings: BuildSettings | None
    ) -> AsyncIterator[Job]:
        """Gives a new job, and afterwards removes all that it left but its record and its cached steps."""
        key, store = ImageKey(caller.tenant, kind, name), self.local.tenant_images
        await self.peers.images.catch_up()
        self._check_may_open(caller, key)
        job_id = ids.new_id(self.local.store.tag)
        scratch = store.directory_of(key.tenant) / "scratch" / job_id
        try:
            with store.pinning() as pin:
                self._jobs.add(job := Job(job_id, caller, key, scratch, pin, settings))
                try:
                    store.directory.mkdir(0o700, exist_ok=True)
                    scratch.mkdir(0o700, parents=True)
                    yield job
                except OSError as error:
                    raise host_error(error, f"make the {kind} `{name}`") from None
                finally:
                    await uncancellable(self._clean_up(job))
        finally:
            with logging_failure():
                await uncancellable(self.storage.caches.tidy_tenant(key.tenant))

    async def receive(self, job: Job, folder: str, blocks: AsyncIterable[bytes]) -> None:
        """Stores an uploaded tar file for one folder. An upload of no bytes stands for no file."""
        path = job.scratch / f"{os.urandom(8).hex()}.upload"
        try:
            with path.open("xb") as file:
                await self._write_upload(job, blocks, file)
            if path.stat().st_size:
                job.archives[folder] = path
            else:
                path.unlink()
        except OSError as error:
            raise host_error(error, "store the upload") from None

    async def run(self, job: Job, recipe: Recipe | None, emit: Emit) -> TenantImage:
        """Makes and stores a job's image. A `recipe` of None stands for a volume."""
        tenant, timeout_s = job.key.tenant, self.local.config.now.limits.max_timeout_s
        slots = self._tenant_slots.setdefault(tenant, asyncio.Semaphore(builds_per_tenant()))
        if self._same_name[job.key].locked() or slots.locked() or self._slots.locked():
            await pass_on(emit, "stderr", b"[vmpool] waiting for other builds\n")
        # By name first, so that the later of two equal builds finds all of it cached.
        async with self._same_name[job.key]:
            async with slots, self._slots:
                self._check_name_is_free(job.key)
                try:
                    async with asyncio.timeout(timeout_s):
                        made = await self._work_while_watched(job, recipe, timeout_s, emit)
                except TimeoutError:
                    raise BadRequest(
                        f"The {job.key.kind} was not done within {timeout_s:g} s (limits.max_timeout_s)."
                    ) from None
            record = await uncancellable(self._commit(job, made))
        await self.peers.images.announce(record)
        return record

    def _check_may_open(self, caller: Caller, key: ImageKey) -> None:
        check_may_build(caller)
        worker_process.check_host()
        if key.kind == "template" and key.name in BUILT_IN:
            raise BadRequest(
                f"`{key.name}` is built in. Choose another name, and use FROM template://{key.name}."
            )
        self._check_name_is_free(key)
        if sum(job.key.tenant == key.tenant for job in self._jobs) >= limits.MAX_OPEN_BUILDS:
            problem = f"You have {limits.MAX_OPEN_BUILDS} builds under way, the limit. Try again later."
            raise AtCapacity(problem, _RETRY_S, "quota")

    def _check_name_is_free(self, key: ImageKey) -> None:
        # A template can be built again from its Containerfile, but a volume may be the only copy.
        if key.kind == "volume" and key in self.peers.images.images_of(key.tenant):
            raise BadRequest(f"There is a volume `{key.name}` already. Choose another name, or remove it.")

    async def _write_upload(self, job: Job, blocks: AsyncIterable[bytes], file: BinaryIO) -> None:
        if len(job.archives) >= limits.MAX_BUILD_STEPS:
            raise BadRequest(f"The build has {limits.MAX_BUILD_STEPS} uploads, the limit.")
        room, pending = self.storage.room_for(job.key), bytearray()
        async for block in blocks:
            job.uploaded_bytes += len(block)
            self._check_uploads(job, room)
            pending += block
            if len(pending) >= _WRITE_BYTES:
                await self.storage.check_disk(job.key)
                await in_thread(partial(file.write, pending))
                pending.clear()
        file.write(pending)

    def _check_uploads(self, job: Job, room: int) -> None:
        if job.uploaded_bytes > room:
            raise self.storage.refusal(job.key, room)
        of_tenant = sum(other.uploaded_bytes for other in self._jobs if other.key.tenant == job.key.tenant)
        if of_tenant > self.storage.quota_bytes(job.key.tenant):
            problem = "Your uploads that are under way take all of your quota. Try again when they are done."
            raise AtCapacity(problem, _RETRY_S, "quota")

    async def _work_while_watched(self, job: Job, recipe: Recipe | None, timeout_s: float, emit: Emit) -> Any:
        with self.local.auth.lending(job.caller) as token:
            order = Order(
                name=job.key.name,
                recipe=recipe,
                archives={folder: str(path) for folder, path in job.archives.items()},
                most_bytes=self.storage.room_for(job.key),
                scratch=str(job.scratch),
                images=str(self.local.tenant_images.cache_of(job.key.tenant).images),
                url=f"unix://{paths.state_socket()}",
                token=token,
                timeout_s=timeout_s,
                trusted_pem=self.gateway.trusted_pem(),
            )
            self.by_token[token] = job
            work = asyncio.create_task(worker_process.run_worker(job, order, emit))
            watch = asyncio.create_task(self.storage.watch(job.key))
            tasks = (work, watch, asyncio.create_task(self._stopped.wait()))
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if self._refusal:
                    raise copy.copy(self._refusal)
                return (work if work.done() else watch).result()
            finally:
                for task in tasks:
                    task.cancel()
                try:
                    await uncancellable(asyncio.gather(*tasks, return_exceptions=True))
                finally:
                    del self.by_token[token]

    async def _commit(self, job: Job, made: Any) -> TenantImage:
        settings: dict[str, Any] = {}
        if job.settings:
            settings = requests.parse(Definition, made).model_dump(exclude={"saved_at"})
            image = Path(settings.pop("image"))
        else:
            image = await self.local.tenant_images.add(job.key.tenant, None, Path(made), job.pin)
        async with self._commits[job.key.tenant]:
            await self.peers.images.catch_up()
            self._check_name_is_free(job.key)
            saved_at = self.peers.images.time_for_change(job.key)
            min_sizes = job.settings.min_sizes if job.settings else {}
            record = TenantImage(*job.key, image.name, image.stat().st_size, saved_at, settings, min_sizes)
            # Frameworks build before every run. Other nodes should not fetch the same image again for that.
            before = self.peers.images.images_of(job.key.tenant).get(job.key)
            if before and before == replace(record, saved_at=before.saved_at):
                return before
            self.storage.make_fit(job.key, record.file, record.size)
            await self.local.tenant_images.save(record)
        return record

    async def _clean_up(self, job: Job) -> None:
        try:
            cause = Cause("killed", "its build ended")
            await asyncio.gather(*(self.sandboxes.kill(sandbox, cause) for sandbox in job.sandboxes))
            with logging_failure():
                await worker_process.remove_traces(job.scratch)
        finally:
            self._jobs.remove(job)
