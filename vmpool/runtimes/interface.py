"""Defines what every runtime offers. A runtime is one folder that implements `Runtime`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from vmpool.agent.connection import Channel
from vmpool.config import Config
from vmpool.host.checks import Check
from vmpool.images.cache import Artifact, Progress
from vmpool.runtimes.machine import Machine


@dataclass(frozen=True)
class MachineSpec:
    """Describes the machine to start: its images and its size."""

    template_image: Path
    agent_dir: Path
    vcpus: int
    memory_mib: int
    disk_mib: int
    max_processes: int
    containers: bool = False
    """Gives root in the guest, and nothing on the host, what it takes to make containers."""
    disk_mib_s: int | None = None
    """Bounds the guest's use of the host's disk. It is the pool's as it now is, and is never stored."""
    volumes: tuple[tuple[str, Path], ...] = ()
    """For each volume, its path in the guest and its image, or its tree if the runtime needs that."""


@dataclass(frozen=True)
class SaveCost:
    """Estimates what a save takes of the host while it is under way."""

    disk_mib: int = 0
    memory_mib: int = 0


@dataclass(frozen=True)
class Capabilities:
    """Holds the facts about a runtime that the rest of vmpool depends on."""

    agent_file: str
    """The entry of the agent's directory that it runs: an image or a tree."""
    has_disk: bool = False
    """Whether a machine has a disk on the host's, which a save keeps apart from its memory."""
    has_own_clock: bool = False
    """Whether the guest's clock can drift from the host's."""
    prepares_without_snapshot: bool = False
    """Whether `prepare` works before the snapshot's files exist."""
    guest_address: str | None = None
    """The address of the guest's network device. None means that the guest has only a proxy."""
    resolver: str | None = None
    """The address of the guest's DNS server."""
    companions: tuple[str, ...] = ()
    """Names of what its programs need beside them, and what is therefore copied with them."""


class Runtime(Protocol):
    """Boots, saves and restores machines. An instance stands for one installed version.

    The static methods need only a machine's record, so they also serve machines of an earlier daemon.
    A method that fails or is cancelled leaves its machine for the caller to remove.
    """

    name: ClassVar[str]
    capabilities: ClassVar[Capabilities]
    tested_versions: ClassVar[Mapping[str, tuple[str, ...]]]
    """By architecture, the versions on which the contract suite has passed."""

    programs: dict[str, Path]
    """What it was opened with, by role."""
    version: str
    versions: dict[str, str]
    """Its own version, and that of the guest's kernel if it brings one."""
    fingerprint: str
    """Changes whenever this runtime could no longer restore its earlier snapshots."""
    warning: str | None
    """Names the known holes of this version, and then the way to upgrade."""
    mounts_images: bool
    """Whether it can mount a volume's image. If not, it takes the volume as a tree of files."""

    def __init__(self, programs: dict[str, Path]) -> None:
        """Opens the programs that `find` gave, and raises HostError if they are unfit. Blocks."""

    @staticmethod
    def host_problem() -> str | None:
        """Says why this host cannot run it, if that is known without a boot."""

    @staticmethod
    def check_host() -> Iterable[Check]:
        """Examines the host's settings that matter to this runtime alone."""

    @staticmethod
    def install(config: Config, progress: Progress, containers: bool) -> None:
        """Downloads or builds whatever it needs and the configuration does not name."""

    @staticmethod
    def debian_artifacts() -> list[Artifact]:
        """Lists what `install` may build from Debian's packages, and a refresh therefore renews."""

    @staticmethod
    def find(config: Config, containers: bool) -> dict[str, Path]:
        """Locates its programs, by role."""

    @staticmethod
    def unmet_minimum(config: Config, version: str) -> str | None:
        """Returns the operator's minimum version, if `version` is below it."""

    async def boot(self, machine: Machine, spec: MachineSpec, disk_from: Path | None = None) -> None:
        """Starts a machine from nothing, or with the disk of the snapshot `disk_from`."""

    async def prepare(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        """Does ahead of time all of `restore` that needs none of the guest's memory."""

    async def restore(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        """Loads a snapshot into a new machine, or into one that was prepared."""

    async def save(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        """Writes a quiesced machine into an empty directory. It then stands still until `resume`."""

    @staticmethod
    def save_cost(machine: Machine, spec: MachineSpec) -> SaveCost:
        """Estimates from above what `save` would take now. Blocks."""

    @staticmethod
    def disk_in_memory(machine: Machine) -> int:
        """Returns the bytes that a machine has written to a disk which is in the host's memory. Blocks."""

    @staticmethod
    async def resume(machine: Machine, spec: MachineSpec) -> None:
        """Lets a machine run again, wherever a save stopped, even one that an earlier daemon began."""

    @staticmethod
    def lower_memory_limit(machine: Machine, spec: MachineSpec) -> bool:
        """Takes back what it can of the memory that a save was given, and says if that was all. Blocks."""

    @staticmethod
    async def dial(machine: Machine) -> Channel:
        """Opens a channel to the agent, or raises OSError."""

    @staticmethod
    async def dial_tunnel(machine: Machine) -> Channel:
        """Opens the channel between the agent and the gateway, or raises OSError."""

    @staticmethod
    async def open_egress(machine: Machine, into: dict[str, int]) -> None:
        """Adds the descriptors that become readable when the guest wants the network."""

    async def open_events(self, machine: Machine, afresh: bool) -> None:
        """Connects `machine.events`, if need be. `afresh` drops those so far. Raises OSError or HostError."""

    def check_network(self) -> None:
        """Raises if the host cannot give a guest its network. It changes nothing, and blocks."""

    @staticmethod
    def renewal() -> dict[str, Any]:
        """Returns what the agent's `renew` must set in a restored guest, because the runtime does not."""
