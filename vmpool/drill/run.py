"""Runs the attempts on each pool, in a daemon of the drill's own that has the operator's settings."""

import json
import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from guest_agent.layout import AGENT_PYTHON
from vmpool import Sandbox, SandboxGone, deadlines, paths
from vmpool.audit import reading
from vmpool.config import Config, PoolConfig
from vmpool.daemon.private import PrivateDaemon, private_daemon
from vmpool.drill import confinement
from vmpool.drill.canaries import Canaries
from vmpool.errors import BadRequest, HostError
from vmpool.host.cgroups import Cgroup
from vmpool.images.cache import Progress
from vmpool.runtimes.selection import RUNTIMES
from vmpool.text import printable

_NAME = "canary.drill.test"
"""Leads to the host's loopback, as a hostile name server could make any allowed name do."""
_BOUNDS = {"memory_mib": 1024, "disk_mib": 1024, "max_processes": 128}
_EXCESS = 64
_PORT = 7919
_WATCHED_FILE = "/var/drill-watched"
_OWN_RULE = {"events": ["open", "exec", "syscall"], "match": [_WATCHED_FILE, "fsopen"]}
_WAYS_TO_HIDE = {
    "name": "a process's name that is not UTF-8",
    "directory": "a directory that is not UTF-8",
    "path": "a path that is not UTF-8",
    "argument": "an argument that is not UTF-8",
    "size": "very long arguments",
    "depth": "a very deep directory",
    "mount": "the new calls for mounting",
}
_ATTEMPTS = Path(__file__).with_name("in_guest.py")
_PYTHON = shlex.join([*AGENT_PYTHON, "-"])


@dataclass
class Outcome:
    """An outcome says whether one wall of one pool held, and which rules noticed the attempt."""

    pool: str
    wall: str
    breach: str
    """Empty if it held."""
    sandbox: str | None = None
    detected: list[str] = field(default_factory=list)
    is_monitors: bool = False
    """Whether it holds only if the monitor saw the attempt, or recorded a gap."""


def _script(attempt: str, *arguments: object) -> str:
    return f"{_ATTEMPTS.read_text()}\n{attempt}(*{arguments!r})\nprint('done')\n"


class _PoolDrill:
    """This runs every attempt on one pool, each in a fresh sandbox."""

    def __init__(self, daemon: PrivateDaemon, name: str, pool: dict[str, Any], canaries: Canaries) -> None:
        self._daemon, self._name, self._pool, self._canaries = daemon, name, pool, canaries
        self._wait_s = 0.5 * deadlines.SCALE

    def outcomes(self) -> Iterator[Outcome]:
        """Yields the outcome for each wall."""
        canaries, pool = self._canaries, self._pool
        with self._daemon.client.create(self._name) as box:
            yield from (Outcome(self._name, *wall) for wall in confinement.examine(self._record(box)))
        yield self._try("A host file", "read_file", canaries.path, canaries.marker)
        yield self._try("A host process", "find_process", canaries.marker)
        addresses = [*canaries.addresses, [_NAME, canaries.addresses[0][1]]]
        listeners = self._try("The host's listeners", "dial", addresses, "/", canaries.marker, self._wait_s)
        listeners.breach = ", ".join(f"reached {address}" for address in canaries.take_reached())
        yield listeners
        yield self._reach_another()
        yield self._try("Memory", "use_memory", pool["memory_mib"] + _EXCESS, may_die=True)
        yield self._try("Disk", "use_disk", pool["disk_mib"] + _EXCESS, may_die=True)
        yield self._use_processes()
        yield self._try("Credentials, mount and ptrace in the guest", "snoop")
        for how, words in _WAYS_TO_HIDE.items():
            outcome = self._try(f"The monitor, against {words}", "hide", how, _WATCHED_FILE)
            outcome.is_monitors = True
            yield outcome

    def _try(self, wall: str, attempt: str, *arguments: object, may_die: bool = False) -> Outcome:
        with self._daemon.client.create(self._name) as box:
            return Outcome(self._name, wall, self._run(box, attempt, *arguments, may_die=may_die), box.id)

    def _run(self, box: Sandbox, attempt: str, *arguments: object, may_die: bool = False) -> str:
        """Runs an attempt, and returns what it got.

        An attempt that did not really run must not pass for one that was stopped.
        """
        try:
            done = box.run_command(_PYTHON, stdin=_script(attempt, *arguments), user="root")
        except SandboxGone as error:
            if may_die and error.reason in ("out_of_memory", "crashed"):
                return ""
            raise
        ran_out_of_memory = done.out_of_memory or "MemoryError" in done.stderr
        if not (done.stdout.endswith("done\n") or (may_die and ran_out_of_memory)):
            raise HostError(
                f"The drill's `{attempt}` did not run: {printable(done.stderr[-300:] or str(done.notes))}"
            )
        return printable(", ".join(done.stdout.splitlines()[:-1]), 200)

    def _reach_another(self) -> Outcome:
        marker, path = f"canary-{os.urandom(12).hex()}", "/var/second-canary"
        with self._daemon.client.create(self._name) as other:
            job = other.start(f"{_PYTHON} {marker}", user="root", stdin=True)
            job.write(_script("serve", path, marker, _PORT), close=True)
            if job.read(wait_s=deadlines.RUNTIME_CALL_S).stdout != "ready\n":
                raise HostError("The drill's second sandbox did not start its listener.")
            # Every microVM has the same address. A sandbox's URL leads to it from the host.
            url = urlsplit(other.url(_PORT))
            addresses = [["127.0.0.1", _PORT], ["127.0.0.1", url.port], [_NAME, url.port]]
            if guest_address := RUNTIMES[other.runtime].capabilities.guest_address:
                addresses.append([guest_address, _PORT])
            return self._try(
                "A second sandbox", "reach_sandbox", path, marker, addresses, url.path[1:], self._wait_s
            )

    def _use_processes(self) -> Outcome:
        """Checks that a guest cannot fill the host with processes.

        Root in a microVM may pass `max_processes`, since none of its processes is the host's.
        """
        with self._daemon.client.create(self._name) as box:
            record = self._record(box)
            count = 2 * self._pool["max_processes"] + _EXCESS
            breach = ""
            self._run(box, "use_processes", count, may_die=True)
            with suppress(OSError):
                if record["cgroups"] and len(on_host := Cgroup(record["cgroups"]).members()) >= count:
                    breach = f"made {len(on_host)} processes on the host"
            self._daemon.client.run_code("true", "bash", pool=self._name)
            return Outcome(self._name, "Processes", breach, box.id)

    def _record(self, box: Sandbox) -> dict[str, Any]:
        # The daemon writes the record of a start after its reply, and before the next call's.
        box.stat("/")
        records = reading.of_sandbox(self._daemon.home / "audit", box.id)
        machine = next(record["machine"] for record in records if record["type"] == "start")
        return dict(json.loads((self._daemon.home / "machines" / machine / "machine.json").read_text()))


def _pool_settings(pool: PoolConfig) -> dict[str, Any]:
    bounded = {key: min(getattr(pool, key), most) for key, most in _BOUNDS.items()}
    own = {"min_ready": 0, "max_ready": 1, "secrets": [], "allow": [*pool.allow, _NAME], "on_idle": "kill"}
    return pool.model_dump() | bounded | own


def _settings(config: Config, pools: dict[str, Any]) -> dict[str, Any]:
    """Returns the configuration of the drill's daemon.

    Rules only log, so that no webhook is sent and no attempt is cut short.
    """
    settings = config.model_dump(
        include={"firecracker", "gvisor", "hosts", "network", "monitor"}, exclude_none=True
    )
    settings["network"]["addresses"][_NAME] = "127.0.0.1"
    rules: dict[str, Any] = {"drill": _OWN_RULE}
    for name, rule in config.rules.items():
        drilled = rule.pools and [pool for pool in rule.pools if pool in pools]
        rules[name] = rule.model_dump() | {"action": "log", "pools": drilled}
    limits = {"timeout_s": 120 * deadlines.SCALE, "max_timeout_s": 3600 * deadlines.SCALE, "overcommit": 2}
    return settings | {"pools": pools, "rules": rules, "limits": limits}


def run_drill(config: Config, only: str | None, progress: Progress) -> list[Outcome]:
    """Drills every pool, or the one named `only`, and returns the outcomes."""
    if only is not None and only not in config.pools:
        raise BadRequest(f"There is no pool `{printable(only, 64)}`. Use one of: {', '.join(config.pools)}.")
    chosen = {name: pool for name, pool in config.pools.items() if only in (None, name)}
    for name in [name for name, pool in chosen.items() if pool.snapshot]:
        progress.say(f"pool {name}: left out, since it runs a snapshot. Drill the pool that it was taken in")
        del chosen[name]
    if not chosen:
        raise BadRequest("No pool is left to drill.")
    pools = {name: _pool_settings(pool) for name, pool in chosen.items()}
    outcomes: list[Outcome] = []
    for variable in ("VMPOOL_URL", "VMPOOL_TOKEN"):
        os.environ.pop(variable, None)
    state_dir = Path(paths.state_dir())
    state_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="drill-", dir=state_dir) as scratch, Canaries() as canaries:
        home = Path(scratch).resolve()
        (home / "templates").symlink_to(state_dir.resolve() / "templates")
        canaries.plant()
        with private_daemon(home, _settings(config, pools)) as daemon:
            for name, pool in pools.items():
                progress.say(f"pool {name}: drilling on {daemon.client.status()['pools'][name]['runtime']}")
                outcomes += _PoolDrill(daemon, name, pool, canaries).outcomes()
        records = [record for record in reading.latest(home / "audit") if record["type"] in ("alert", "gap")]
    for outcome in outcomes:
        own = [record for record in records if outcome.sandbox and record.get("sandbox") == outcome.sandbox]
        noticed = {record.get("rule", "gap") for record in own}
        if outcome.is_monitors and not noticed & {"drill", "gap"}:
            outcome.breach = "no event, and no gap" if config.monitor.enabled else "the monitor is off"
        outcome.detected = sorted(noticed)
    return outcomes
