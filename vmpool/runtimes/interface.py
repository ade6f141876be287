"""What every runtime offers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vmpool import deadlines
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

    @property
    def save_s(self) -> float:
        """How long writing or loading all of it may take."""
        return deadlines.RUNTIME_CALL_S * (1 + (self.memory_mib + self.disk_mib) / 2048)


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

    async def boot(self, machine: Machine, spec: MachineSpec, disk_from: Path | None = None) -> None:
        """`disk_from` is a snapshot, of a runtime that saves a disk."""

    async def save(self, machine: Machine, spec: MachineSpec, snapshot: Path) -> None:
        """Writes a quiesced machine into an empty directory. It then stands still until `go_on`."""

    @staticmethod
    async def go_on(machine: Machine) -> None:
        """Lets a machine run again, wherever a save stopped. It needs nothing but the machine's record."""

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
