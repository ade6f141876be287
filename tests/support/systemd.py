"""A real systemd as PID 1 of a container that shares the host's programs, and changes nothing of the host's.

It sees only the units in its own /etc, the journal's, and empty targets. Its network is its own loopback.
"""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.daemon import VMPOOL, wait_until
from vmpool.deadlines import SCALE
from vmpool.host import cgroups

_TARGETS = {
    "sysinit": "Wants=systemd-journald.service\nAfter=systemd-journald.service",
    "basic": "Requires=sysinit.target\nAfter=sysinit.target",
    "multi-user": "Requires=basic.target\nAfter=basic.target",
    "shutdown": "",
}

_INIT = r"""
set -e
work=$1 && shift
ip link set lo up
mount -t overlay -o "lowerdir=/etc,upperdir=$work/etc,workdir=$work/overlay" none /etc
mount -t tmpfs -o mode=755 none /etc/systemd/system
mount -t tmpfs -o mode=755 none "$work/dev"
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx "$work/dev"
mkdir "$work/dev/net" "$work/dev/pts" "$work/dev/shm"
for node in kvm net/tun; do [ ! -e "/dev/$node" ] || cp -a "/dev/$node" "$work/dev/$node"; done
touch "$work/dev/console" && mount --bind "$work/console" "$work/dev/console"
mount -t overlay -o "lowerdir=/var/lib,upperdir=$work/lib,workdir=$work/overlay-lib" none /var/lib
mkdir -p /var/lib/vmpool && mount --bind "$work/state" /var/lib/vmpool
mount -t tmpfs -o mode=755 none "$work/run" && cp -a "$work/units" "$work/run/units"
mount --rbind "$work/dev" /dev
if [ $# = 0 ]; then
  umount /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup
else
  mount -t tmpfs -o mode=755 none /sys/fs/cgroup
  for names; do
    top=/sys/fs/cgroup/${names#name=}
    mkdir "$top" && mount -t cgroup -o "$names" none "$top"
    for name in $(echo "$names" | grep , | tr , ' '); do ln -s "$names" "/sys/fs/cgroup/$name"; done
  done
  mount -o remount,ro /sys/fs/cgroup
fi
mount --rbind "$work/run" /run
mount -t tmpfs none /var/log
mkdir /run/tmp /run/tmp-work
[ -w /tmp ] || mount -t overlay -o lowerdir=/tmp,upperdir=/run/tmp,workdir=/run/tmp-work none /tmp
mount -o remount,bind,ro /sys
# Only while systemd starts, when it would raise limits of the host's kernel.
mount --bind /proc/sys /proc/sys && mount -o remount,bind,ro /proc/sys
test ! -w /proc/sys/fs/file-max
exec env -i container=test SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/units SYSTEMD_GENERATOR_PATH=/none \
  SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none /lib/systemd/systemd --unit=multi-user.target
"""


class Container:
    def __init__(self, work):
        self.work = work
        self.state = work / "state"
        self.env = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "LANG": "C.UTF-8",
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        self.env |= {
            name: os.environ[name] for name in ("VMPOOL_CACHE", "VMPOOL_TIME_SCALE") if name in os.environ
        }
        self.pid = None
        self._lay_out()
        groups = _make_groups()
        self._groups = list(groups.values())
        self._init_scope = groups.get("name=systemd", self._groups[0]) / "init.scope"
        join = "".join(f"echo $$ >{group}/cgroup.procs && " for group in self._groups)
        hierarchies = list(filter(None, groups))
        # In two steps, so that only systemd is in its top cgroup.
        outer = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", f'{join} exec "$@"', "sh"]
        inner = ["unshare", "--cgroup", "--ipc", "--net", "--uts", "sh", "-c", _INIT, "sh"]
        self._process = subprocess.Popen(
            [*outer, *inner, work, *hierarchies],
            stdin=subprocess.DEVNULL,
            env=self.env,
        )

    def wait_for_boot(self):
        def is_up():
            assert self._process.poll() is None, (self.work / "console").read_text()
            for pid in (self._init_scope / "cgroup.procs").read_text().split():
                if (
                    Path(f"/proc/{pid}/status")
                    .read_text()
                    .partition("NSpid:")[2]
                    .split("\n")[0]
                    .endswith("\t1")
                ):
                    self.pid = pid
            return (
                self.pid
                and self.run("systemctl", "is-active", "multi-user.target", check=False).returncode == 0
            )

        wait_until(lambda: self._process.poll() is not None or self._init_scope.exists())
        wait_until(is_up, 60)
        self.run("umount", "--lazy", "/proc/sys")

    def command(self, *argv):
        return ["nsenter", "--all", f"--target={self.pid}", *map(str, argv)]

    def run(self, *argv, check=True, **options):
        done = subprocess.run(
            self.command(*argv), env=self.env, capture_output=True, text=True, timeout=150 * SCALE, **options
        )
        assert not (check and done.returncode), done.stdout + done.stderr + self.journal()
        return done

    def vmpool(self, *arguments, **options):
        return self.run(*VMPOOL, *arguments, **options).stdout.strip()

    def journal(self, *options):
        return self.run("journalctl", "--no-pager", *options, check=False).stdout

    def show(self, name, unit="vmpool"):
        return self.run("systemctl", "show", "--value", f"--property={name}", unit).stdout.strip()

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root{inside}")

    def machine_groups(self):
        # Unlike a recursive glob, os.walk passes over a group that systemd removes meanwhile.
        found = [Path(directory) for group in self._groups for directory, _, _ in os.walk(group)]
        return [path for path in found if re.fullmatch("vmpool-[0-9a-f]{16}", path.name)]

    def close(self):
        if self.pid:
            os.kill(int(self.pid), signal.SIGKILL)
        else:
            self._process.kill()
        self._process.wait()
        wait_until(self._remove_groups)

    def _remove_groups(self):
        for group in self._groups:
            for directory, _, _ in os.walk(group, topdown=False):
                with suppress(OSError):
                    os.rmdir(directory)
        return not any(group.exists() for group in self._groups)

    def _lay_out(self):
        for name in ("etc", "overlay", "lib", "overlay-lib", "dev", "run", "state", "units"):
            (self.work / name).mkdir()
        (self.work / "console").touch()
        (self.work / "etc/machine-id").write_text(os.urandom(16).hex() + "\n")
        for name, lines in _TARGETS.items():
            (self.work / f"units/{name}.target").write_text(f"[Unit]\nDefaultDependencies=no\n{lines}\n")
        for name in ("systemd-journald.service", "systemd-journald.socket"):
            (self.work / "units" / name).symlink_to(f"/lib/systemd/system/{name}")


def _make_groups():
    """One in each hierarchy, so that whatever systemd does stays below them."""
    top, name = Path("/sys/fs/cgroup"), f"vmpool-test-systemd-{os.getpid()}"
    if cgroups.version() == 2:
        (top / "cgroup.subtree_control").write_text("+cpu +memory +pids")
        groups = {"": top / name}
    else:
        own = (line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        groups = {names: top / names.removeprefix("name=") / path[1:] / name for names, path in own if names}
    for names, group in groups.items():
        group.mkdir()
        for file in ("cpuset.cpus", "cpuset.mems") if names == "cpuset" else ():
            (group / file).write_text((group.parent / file).read_text())
    return groups
