"""Serves the operator's builds, with the host's own logins and network. It needs no running daemon."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from vmpool import Client, Sandbox
from vmpool.building.registries import Registries
from vmpool.config import Config
from vmpool.daemon.private import private_daemon
from vmpool.errors import HostError
from vmpool.images import rootfs
from vmpool.images.cache import Progress
from vmpool.images.store import ImageStore
from vmpool.images.templates import BUILT_IN, Template, Templates
from vmpool.runtimes.selection import choose_runtime


@dataclass(frozen=True)
class Resources:
    """These are what a build's sandbox gets: its network allow list, memory and disk."""

    allow: list[str]
    memory_mib: int
    disk_mib: int


@dataclass
class LocalBackend:
    """Runs each sandbox in a private daemon. `Backend` describes the methods."""

    config: Config
    images: ImageStore
    resources: Resources
    registries: Registries
    progress: Progress
    step_timeout_s: float = 6 * 3600

    def __post_init__(self) -> None:
        self.scratch = self.images.scratch
        self._runtime = next(iter(self.config.pools.values())).runtime

    def cached(self, key: str) -> Path | None:
        return self.images.cached(key)

    def store(self, key: str, file: Path) -> Path:
        return self.images.take(key, file)

    def holds(self, image: Path) -> bool:
        return image.parent == self.images.images

    def find_template(self, name: str) -> Template:
        if name in BUILT_IN:
            rootfs.build_template(name, self.config.images.debian_mirror, self.progress)
        return self.images.templates.find(name)

    def pulling(self, reference: str) -> AbstractContextManager[Registries]:
        return self.registries.logged_in(reference, self.scratch, self.progress)

    @contextmanager
    def sandbox(self, image: str) -> Iterator[Sandbox]:
        with self._daemon("build", Template.bare(image)) as client, client.create("build") as box:
            yield box

    def try_out(self, name: str, template: Template) -> None:
        # A daemon starts only once it has restored a clone of each pool.
        with self._daemon(name, template):
            pass

    @contextmanager
    def _daemon(self, name: str, template: Template) -> Iterator[Client]:
        """Runs a private daemon with one pool, named as its template is."""
        self._install(template)
        pool = {
            "template": name,
            "runtime": self._runtime,
            "min_ready": 0,
            "max_ready": 0,
            "max_processes": 1024,
            "vcpus": min(4, len(os.sched_getaffinity(0))),
            **vars(self.resources),
        }
        settings = {
            "pools": {name: pool},
            "limits": dict.fromkeys(("max_timeout_s", "idle_timeout_s"), self.step_timeout_s),
            "monitor": {"enabled": False},
            "audit": {"enabled": False},
            **self.config.model_dump(include={"firecracker", "gvisor", "hosts", "network"}),
        }
        with tempfile.TemporaryDirectory(dir=self.scratch) as home:
            own = Templates(Path(home))
            own.images.mkdir(parents=True)
            (own.images / name).symlink_to(template.image)
            own.save(name, replace(template, image=name))
            with private_daemon(Path(home), settings) as daemon:
                yield daemon.client

    def _install(self, template: Template) -> None:
        """Installs the runtime and the agent if they are missing, as on a host that was never set up."""
        choice = choose_runtime(self._runtime)
        try:
            choice.open(self.config, template.containers)
        except HostError:
            choice.install(self.config, self.progress, template.containers)
        if not rootfs.agent_image().path.exists():
            rootfs.build_agent(self.config.images.debian_mirror, self.progress)
