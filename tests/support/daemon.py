"""A real daemon in a state directory of its own, and a census of what it holds on the host."""

import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from tests.support.assets import firecracker_settings, runsc
from vmpool import Client, DaemonUnavailable
from vmpool.audit import reading
from vmpool.config import load_config
from vmpool.config.writing import as_toml
from vmpool.deadlines import SCALE
from vmpool.host import cgroups
from vmpool.pool.template import TemplateRestorer

VMPOOL = [sys.executable, "-m", "vmpool"]
MEMORY_MIB, DISK_MIB, MAX_PROCESSES = 512, 512, 64
LOGS = set()
"""This holds the log file of every daemon that was started."""
if SCALE > 1:
    MEMORY_MIB = 256

_token_numbers = itertools.count()


def wait_until(condition, seconds=20):
    give_up = time.monotonic() + seconds * SCALE
    while not (outcome := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.01 * SCALE)
    return outcome


def free_port():
    """For a daemon that must come back on the same one. It is below the range that Linux hands out."""
    for port in itertools.count(20_000 + os.getpid() % 10_000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    return None


def settings_for(runtime, pools=None, **sections):
    """Gives a whole configuration. Pools differ from the test's standard one only as they say."""
    standard = {
        "runtime": runtime,
        "min_ready": 1,
        "max_ready": 2,
        # It would boot a machine in the background of whichever test follows one that used MCP.
        "preload": False,
        "memory_mib": MEMORY_MIB,
        "disk_mib": DISK_MIB,
        "max_processes": MAX_PROCESSES,
    }
    settings = {
        "pools": {name: standard | pool for name, pool in (pools or {"default": {}}).items()},
        **sections,
    }
    settings["limits"] = {"timeout_s": 60 * SCALE, **settings.get("limits", {})}
    if runtime == "firecracker":
        settings["firecracker"] = firecracker_settings() | settings.get("firecracker", {})
    elif os.environ.get("VMPOOL_TEST_RUNSC"):
        settings["gvisor"] = {"binary": str(runsc())} | settings.get("gvisor", {})
    return settings


def processes_naming(text):
    found = []
    for entry in Path("/proc").iterdir():
        with suppress(OSError):
            if entry.name.isdigit() and os.fsencode(text) in (entry / "cmdline").read_bytes():
                found.append(int(entry.name))
    return found


def leftovers(home, machine_ids):
    """Whatever on the host still belongs to these machines. Their namespaces die with their processes."""
    found = [*home.glob("*/*.partial"), *home.glob("saved/transient-*")]
    found += [line for line in Path("/proc/self/mounts").read_text().splitlines() if str(home) in line]
    for machine_id in machine_ids:
        found += [*home.glob(f"machines/{machine_id}"), *processes_naming(machine_id)]
        found += [path for parent in set(cgroups.parents()) for path in parent.glob(f"vmpool-{machine_id}")]
        found += [path for parent in ("/run", "/tmp") for path in Path(parent).glob(f"*{machine_id}*")]
    return found


def limit_cpu(record, share):
    folder = Path(record["cgroups"][-1])
    is_v2 = cgroups.version() == 2
    with suppress(OSError):
        (folder / ("cpu.max.burst" if is_v2 else "cpu.cfs_burst_us")).write_text("0")
    (folder / ("cpu.max" if is_v2 else "cpu.cfs_quota_us")).write_text(str(int(share * 100_000)))


def share_snapshots(source_home, home):
    """Saves a boot and a copy of the images, which are slow in the lab."""
    for name in ("snapshots", "kept"):
        if (source_home / name).exists():
            shutil.copytree(source_home / name, home / name, True, copy_function=os.link, dirs_exist_ok=True)


class Daemon:
    def __init__(self, home, settings, namespace=None):
        self.home = home
        self.inside = namespace.entered if namespace else nullcontext
        self.socket = Path(settings.get("server", {}).get("socket", home / "vmpool.sock"))
        self.url = f"unix://{self.socket}"
        self.config = home / "vmpool.toml"
        self.config.write_text(as_toml(settings))
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("VMPOOL_URL", "VMPOOL_TOKEN")
        }
        self.env = inherited | {"VMPOOL_HOME": str(home), "VMPOOL_CONFIG": str(self.config)}
        self.program = VMPOOL
        self.process = None
        self._seen = set()

    def start(self, *options):
        LOGS.add(self.home / "log")
        with (self.home / "log").open("ab") as log, self.inside():
            self.process = subprocess.Popen(
                [*self.program, "serve", *options],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(self._answers, 60)
        return self

    def _answers(self):
        assert self.process.poll() is None, self.log()
        with suppress(DaemonUnavailable), self.client(reconnect_s=0) as client:
            return client.status()

    def client(self, token=None, **options):
        return Client(self.url, token, **options)

    def remote(self, token, **options):
        return Client(self.http(), token, **options)

    def http(self, path=""):
        with self.client() as client:
            state = client.status()
        assert state["listen"], "This daemon has no listener."
        return f"{'https' if state['tls'] else 'http'}://{state['listen']}{path}"

    def token(self, *options):
        done = self.cli("token", "create", f"token-{next(_token_numbers)}", *options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    @contextmanager
    def editing_config(self):
        """Yields the settings in the file, and writes them back without a reload."""
        settings = tomllib.loads(self.config.read_text())
        yield settings
        self.config.write_text(as_toml(settings))

    def reconfigure(self, settings):
        self.config.write_text(as_toml(settings))
        return self.cli("reload")

    def cli(self, *arguments, **options):
        options = {"env": self.env, "capture_output": True, "text": True, "timeout": 120 * SCALE, **options}
        if "input" not in options:
            options["stdin"] = subprocess.DEVNULL
        return subprocess.run([*VMPOOL, *map(str, arguments)], **options)

    def pool(self, name="default"):
        with self.client() as client:
            return client.status()["pools"][name]

    def gateway_pid(self):
        with self.client() as client:
            return client.status()["gateway_pid"]

    def log(self):
        return (self.home / "log").read_text()

    def audit(self, kind, **fields):
        """Oldest first."""
        wanted = {"type": kind, **fields}.items()
        return [record for record in reading.latest(self.home / "audit") if wanted <= record.items()][::-1]

    def machines(self):
        found = {path.name for path in self.home.glob("machines/*")}
        self._seen |= found
        return found

    def records(self, prefix=""):
        files = self.home.glob(f"machines/{prefix}*/machine.json")
        return [{"id": file.parent.name, **json.loads(file.read_text())} for file in files]

    def record_of(self, box):
        (record,) = self.records(box.run_command("hostname").stdout.strip().removeprefix("sandbox-"))
        return record

    def clone_source(self):
        """Starts machines in the test's own process, as this daemon would."""
        config = load_config(str(self.config))
        return TemplateRestorer(config, config.pools["default"], self.home)

    def peak_memory_mib(self):
        status = dict(
            line.split(":") for line in Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        )
        return int(status["VmHWM"].split()[0]) / 1024

    def crash(self):
        self.process.kill()
        self.process.wait()
        self.machines()

    def leave(self):
        """As systemd's restart does."""
        self.process.send_signal(signal.SIGUSR2)
        assert self.process.wait(60 * SCALE) == os.EX_TEMPFAIL, self.log()
        self.machines()

    def stop(self, pause=False):
        """Every test that starts a daemon thereby also checks that it stops cleanly."""
        if self.process is None:
            return
        if self.process.poll() is not None and (self.machines() or self.socket.exists()):
            self.start()
        self.machines()
        helpers = []
        with suppress(DaemonUnavailable), self.client() as client:
            helpers = [pid for key, pid in client.status().items() if key.endswith("_pid") and pid]
        # The last release knows only the first.
        self.process.send_signal(signal.SIGTERM if pause or self.program != VMPOOL else signal.SIGQUIT)
        self.process.wait(60 * SCALE)
        assert not any(Path(f"/proc/{pid}").exists() for pid in helpers)
        assert self.machines() == set()
        assert leftovers(self.home, self._seen) == []
        assert not re.search("Traceback|imported late", self.log()), self.log()
        assert self.process.returncode == 0, self.log()
        assert not self.socket.exists()
