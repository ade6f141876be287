"""The script that makes a container fit to hold sandboxes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.assets import CHECKOUT
from vmpool.deadlines import SCALE
from vmpool.host.cgroups import Cgroup, Limits


@pytest.mark.lab
@pytest.mark.cgroup2
def test_running_out_of_memory_at_a_pods_limit_ends_one_process_and_not_all():
    pod = Cgroup.named(f"vmpool-pod-{os.getpid()}")
    pod.create(Limits(memory_mib=64, cpus=2, tasks=64))
    try:
        # As the kubelet does.
        Path(pod.directories[1], "memory.oom.group").write_text("1")
        enter = f'echo $$ >{pod.procs_files[0]} && exec "$@"'
        hog = f"{sys.executable} -Sc 'b\"m\" * (200 << 20)'; echo survived $?"
        argv = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            enter,
            "sh",
            CHECKOUT / "deploy/container-entry",
            "sh",
            "-c",
            hog,
        ]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=60 * SCALE)
        assert done.stdout == "survived 137\n", done
    finally:
        pod.remove()
