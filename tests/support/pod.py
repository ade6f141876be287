"""Runs the DaemonSet's pod under runc, with what a kubelet would make of its manifest.

The host's programs stand in for the image, and a namespace with only loopback for the pod's network.
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import httpx2
import trustme
import yaml

from tests.support.assets import CHECKOUT, KUBERNETES
from tests.support.cluster import SECRET
from tests.support.daemon import settings_for, wait_until
from vmpool import Client, paths
from vmpool.config.writing import as_toml
from vmpool.deadlines import SCALE
from vmpool.host import cgroups

MANIFESTS = CHECKOUT / "deploy/kubernetes"
MEMORY_MIB = 3000
# What Kubernetes hides from, and shows read-only to, a container that is not privileged.
_MASKED = ["/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/timer_list", "/proc/scsi", "/sys/firmware"]
_READ_ONLY = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"]
_PLUGGED = {"devices.kubevirt.io/kvm": "/dev/kvm", "devices.kubevirt.io/tun": "/dev/net/tun"}


def rendered(variant):
    text = subprocess.check_output([KUBERNETES.require() / "kubectl", "kustomize", MANIFESTS / variant])
    return {found["kind"]: found for found in yaml.safe_load_all(text)}


def _instruction(name):
    return json.loads(re.search(rf"^{name} (.*)", (CHECKOUT / "deploy/Containerfile").read_text(), re.M)[1])


def _bind(source, target, mode):
    return {"type": "bind", "source": str(source), "destination": str(target), "options": ["bind", mode]}


def _device(path):
    number = os.stat(path).st_rdev
    return {"type": "c", "major": os.major(number), "minor": os.minor(number), "path": path}


class Pod:
    def __init__(self, directory, runtime, namespace):
        objects = rendered("kvm" if runtime == "firecracker" else runtime)
        (self.container,) = objects["DaemonSet"]["spec"]["template"]["spec"]["containers"]
        self.directory = directory
        self.process = None
        self._namespace = namespace
        self._name = f"vmpool-pod-{os.getpid()}"
        self._runc = ["runc", "--root", directory / "runc"]
        for name in ("root/etc", "root/entry", "root/tmp", "state", "run", "config"):
            (directory / name).mkdir(parents=True)
        settings = tomllib.loads(objects["ConfigMap"]["data"]["vmpool.toml"])
        assert settings["pools"]["default"]["runtime"] == runtime
        settings |= settings_for(runtime, {"default": {"template": "small"}})
        # Debian's runsc has some.
        settings["server"]["accept_known_holes"] = True
        (directory / "config/vmpool.toml").write_text(as_toml(settings))
        (directory / "config/secret").write_text(SECRET)
        issued = trustme.CA().issue_cert("vmpool.vmpool.svc")
        issued.cert_chain_pems[0].write_to_path(directory / "config/tls.crt")
        issued.private_key_pem.write_to_path(directory / "config/tls.key")
        (directory / "root/etc/hosts").write_text("127.0.0.1 localhost nats.nats.svc\n")
        (directory / "root/entry/vmpool-entry").symlink_to(CHECKOUT / "deploy/container-entry")
        for name in ("bin", "sbin", "lib", "lib64"):
            (directory / "root" / name).symlink_to(f"usr/{name}")

    def start(self):
        (self.directory / "config.json").write_text(json.dumps(self._bundle()))
        with (self.directory / "log").open("ab") as log:
            run = [*self._runc, "run", "--bundle", self.directory, self._name]
            self.process = subprocess.Popen(run, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def has_started():
            assert self.process.poll() is None, self.log()
            return self.passes("startupProbe")

        wait_until(has_started, 60)
        return self

    def passes(self, probe):
        get = self.container[probe]["httpGet"]
        (port,) = (port["containerPort"] for port in self.container["ports"] if port["name"] == get["port"])
        url = f"{get['scheme'].lower()}://127.0.0.1:{port}{get['path']}"
        try:
            with self._namespace.entered():
                return httpx2.get(url, verify=False, trust_env=False, timeout=5 * SCALE).is_success
        except httpx2.TransportError:
            return False

    def client(self):
        return Client(f"unix://{self.directory}/run/vmpool/vmpool.sock")

    def execute(self, *argv):
        return subprocess.Popen([*self._runc, "exec", self._name, *argv], stdin=subprocess.DEVNULL)

    def signal(self, name):
        """Gives the container's exit status."""
        subprocess.run([*self._runc, "kill", self._name, name])
        return self.process.wait(60 * SCALE)

    def holders_of(self, capability):
        """The names of the processes that have it on the host, and not just in a user namespace."""
        found = []
        for pid in json.loads(subprocess.check_output([*self._runc, "ps", "--format=json", self._name])):
            with suppress(FileNotFoundError, ProcessLookupError):
                lines = Path(f"/proc/{pid}/status").read_text().splitlines()
                status = dict(line.split(":", 1) for line in lines)
                is_outside = os.path.samefile(f"/proc/{pid}/ns/user", "/proc/self/ns/user")
                if is_outside and int(status["CapPrm"], 16) & capability:
                    found.append(status["Name"].strip())
        return sorted(found)

    def log(self):
        return (self.directory / "log").read_text()

    def _bundle(self):
        container, security = self.container, self.container["securityContext"]
        assert security["capabilities"]["drop"] == ["ALL"]
        granted = [f"CAP_{name}" for name in security["capabilities"]["add"]]
        devices = [_device(_PLUGGED[name]) for name in container["resources"]["limits"] if name in _PLUGGED]
        env = {
            "PATH": f"/entry:{Path(sys.executable).parent}:/usr/sbin:/usr/bin",
            "VMPOOL_CACHE": paths.cache_dir(),
            "VMPOOL_TIME_SCALE": SCALE,
            **{variable["name"]: "node-1" for variable in container["env"]},
        }
        kinds = ["pid", "mount", "ipc", "uts", *(["cgroup"] if cgroups.version() == 2 else [])]
        network = {"type": "network", "path": f"/proc/{os.getpid()}/fd/{self._namespace.fd}"}
        return {
            "ociVersion": "1.0.2",
            "root": {"path": "root", "readonly": security["readOnlyRootFilesystem"]},
            "process": {
                "args": [*_instruction("ENTRYPOINT"), *_instruction("CMD")],
                "cwd": "/",
                "env": [f"{name}={value}" for name, value in env.items()],
                "user": {"uid": security["runAsUser"], "gid": 0},
                "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), granted),
            },
            "mounts": self._mounts(),
            "linux": {
                "namespaces": [network, *({"type": kind} for kind in kinds)],
                "cgroupsPath": f"/{self._name}" if cgroups.version() == 2 else self._name,
                "devices": devices,
                "resources": {
                    "memory": {"limit": MEMORY_MIB << 20},
                    "devices": [
                        {"allow": False, "access": "rwm"},
                        *(device | {"allow": True, "access": "rwm"} for device in devices),
                    ],
                },
                "maskedPaths": _MASKED,
                "readonlyPaths": _READ_ONLY,
            },
        }

    def _mounts(self):
        kernels = (
            ("proc", "/proc", []),
            ("tmpfs", "/dev", ["mode=755"]),
            ("devpts", "/dev/pts", ["newinstance", "ptmxmode=0666"]),
            ("sysfs", "/sys", ["ro"]),
            ("cgroup", "/sys/fs/cgroup", ["ro"]),
        )
        settings = (f"/etc/{name}" for name in ("alternatives", "group", "ld.so.cache", "passwd", "ssl"))
        image = sorted({"/usr", sys.base_prefix, sys.prefix, str(CHECKOUT), paths.cache_dir(), *settings})
        return [
            *({"type": kind, "source": kind, "destination": at, "options": how} for kind, at, how in kernels),
            *(_bind(path, path, "ro") for path in image),
            *(
                _bind(
                    self.directory / mount["name"], mount["mountPath"], "ro" if "readOnly" in mount else "rw"
                )
                for mount in self.container["volumeMounts"]
            ),
        ]
