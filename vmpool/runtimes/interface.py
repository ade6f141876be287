"""What every runtime offers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vmpool.agent.connection import Channel
from vmpool.runtimes.machine import Machine


@dataclass(frozen=True)
class MachineSpec:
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


@dataclass(frozen=True)
class SaveCost:
    """Estimates what a save takes of the host while it is under way."""

    disk_mib: int = 0
    memory_mib: int = 0


class Runtime(Protocol):
    """A method that fails or is cancelled leaves its machine for the caller to remove."""

    name: str
    version: str
    versions: dict[str, str]
    """Of itself, and of the guest's kernel if that is a part of its own."""
    fingerprint: str
    """Changes whenever this runtime could no longer restore its earlier snapshots."""
    warning: str | None
    resolver: str | None
    """The address of the guest's DNS server. None means that the guest has only a proxy."""

    programs: dict[str, Path]
    """What it was opened with."""
    agent_part: str
    """What it uses of the agent's directory."""
    saves_a_disk: bool
    prepares_without_snapshot: bool
    has_own_clock: bool
    """Whether the guest's clock can drift from the host's."""

    async def boot(self, machine: Machine, spec: MachineSpec, disk_from: Path | None = None) -> None:
        """`disk_from` is a snapshot, of a runtime that saves a disk."""

    async def save(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        """Writes a quiesced machine into an empty directory. It then stands still until `go_on`."""

    @staticmethod
    def save_cost(machine: Machine, spec: MachineSpec) -> SaveCost:
        """Estimates from above what `save` would take now. Blocks."""

    @staticmethod
    async def go_on(machine: Machine, spec: MachineSpec) -> None:
        """Lets a machine run again, wherever a save stopped, even one that an earlier daemon began."""

    @staticmethod
    def lower_memory_limit(machine: Machine, spec: MachineSpec) -> bool:
        """Takes back what it can of the room that a save was given, and says if that was all. Blocks."""

    async def prepare(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        """Does ahead of time all of `restore` that needs none of the guest's memory."""

    async def restore(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        """Takes a new machine, or one that was prepared."""

    @staticmethod
    async def dial(machine: Machine) -> Channel:
        """Opens a channel to the agent, or raises OSError. It needs nothing but the machine's record."""

    @staticmethod
    async def dial_tunnel(machine: Machine) -> Channel:
        """As `dial`, for the tunnel between the agent and the gateway."""

    @staticmethod
    async def open_exits(machine: Machine, into: dict[str, int]) -> None:
        """Adds the descriptors that become readable when the guest wants the network."""

    async def open_events(self, machine: Machine, afresh: bool) -> None:
        """Connects `machine.events`, if need be. `afresh` drops those so far. Raises OSError or HostError."""

    def check_network(self) -> None:
        """Blocks, and raises if the host cannot give a guest its network. It changes nothing."""

    @staticmethod
    def renewal() -> dict[str, Any]:
        """What the agent's `renew` must set for a restored guest that the runtime does not set itself."""
