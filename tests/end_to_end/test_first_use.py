"""What a newcomer meets: an install, a daemon that starts on demand, and clear errors."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.assets import CHECKOUT, CONDA_PYTHON, WHEELS, runsc
from tests.support.daemon import VMPOOL
from vmpool.images import rootfs


def check(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def only_line(done):
    assert done.returncode != 0
    (line,) = done.stderr.splitlines()
    return line


def in_private_mounts(daemon, preparation, *arguments):
    command = ["unshare", "--mount", "sh", "-c", f'{preparation} && exec "$@"', "sh", *VMPOOL, *arguments]
    return subprocess.run(command, env=daemon.env, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def readme_example():
    (code,) = re.findall(
        r"^```python\n(.*?)^```", (CHECKOUT / "README.md").read_text(), re.DOTALL | re.MULTILINE
    )
    return code


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python", ["own", pytest.param("conda-forge", marks=pytest.mark.conda)])
def test_an_install_sets_up_and_runs_outside_the_checkout(make_daemon, tmp_path, python, source):
    interpreter = sys.executable if python == "own" else CONDA_PYTHON.require() / "tree/bin/python"
    repository, offline = tmp_path / "repository", ["--no-index", "--find-links", WHEELS.require()]
    ignored = shutil.ignore_patterns(".git", *(CHECKOUT / ".gitignore").read_text().replace("/", "").split())
    shutil.copytree(CHECKOUT, repository, ignore=ignored)
    if source == "wheel":
        check(sys.executable, "-m", "pip", "wheel", *offline, "--no-deps", "-w", tmp_path, repository)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = "-c user.name=Test -c user.email=test@example.com"
        check("sh", "-c", f"git init -q && git add . && git {identity} commit -qm Test", cwd=repository)
        requirement = f"git+file://{repository}"
    check(interpreter, "-m", "venv", "--without-pip", tmp_path / "venv")
    check(
        sys.executable,
        "-m",
        "pip",
        "--python",
        tmp_path / "venv/bin/python",
        "install",
        *offline,
        requirement,
    )
    shutil.rmtree(repository)
    # The runtime is named, so that nothing is downloaded. The agent image is built from the installed files.
    daemon = make_daemon(gvisor={"binary": str(runsc())})
    (tmp_path / "cache").mkdir()
    template = rootfs.template_image("python").require()
    (tmp_path / "cache" / template.name).symlink_to(template)
    check("cp", "-a", *template.parent.glob("agent-python-*"), tmp_path / "cache")
    place = {"cwd": tmp_path, "env": daemon.env | {"VMPOOL_CACHE": str(tmp_path / "cache")}}
    check(tmp_path / "venv/bin/vmpool", "setup", **place)
    try:
        assert check(tmp_path / "venv/bin/python", "-c", readme_example(), **place) == "200\n"
        assert check(tmp_path / "venv/bin/vmpool", "run", "-c", "6 * 7", **place) == "42\n"
        check(tmp_path / "venv/bin/vmpool", "stop", **place)
    finally:
        daemon.cli("stop")
    (package,) = tmp_path.glob("venv/lib/*/site-packages/vmpool")
    for name in ("py.typed", "images/apt_sources.sh", "images/debian_keys"):
        assert (package / name).exists()


def test_clients_that_come_at_once_start_one_daemon_and_other_commands_start_none(make_daemon):
    daemon = make_daemon()
    for command in ("ls", "status", "stop"):
        assert "Start one with `vmpool serve`" in only_line(daemon.cli(command))
    assert "No daemon answers" in only_line(
        daemon.cli("run", "-c", "1", env=daemon.env | {"VMPOOL_URL": daemon.url})
    )
    try:
        with ThreadPoolExecutor(3) as threads:
            created = list(threads.map(lambda _: daemon.cli("create").stdout.strip(), range(3)))
        assert sorted(box["id"] for box in json.loads(daemon.cli("ls", "--json").stdout)) == sorted(created)
    finally:
        daemon.cli("stop")
    assert daemon.machines() == set()


def test_a_daemon_started_on_demand_exits_when_it_is_unused(make_daemon):
    daemon = make_daemon()
    assert daemon.cli("serve", "--on-demand", "0.2").returncode == 0
    assert daemon.machines() == set()


@pytest.mark.parametrize(
    ("broken_module", "expected"),
    [
        ("raise RuntimeError('no loop today')", "failed to start with RuntimeError: no loop today. See"),
        ("raise ExceptionGroup('all', [OSError('inner')])", "failed to start with OSError: inner. See"),
        (
            "import faulthandler, os; faulthandler.enable(); os.abort()",
            "with Fatal Python error: Aborted. See",
        ),
        ("import os; os._exit(3)", "wrote nothing to"),
    ],
    ids=["exception", "group", "crash", "silence"],
)
def test_a_daemon_that_dies_on_demand_shows_the_cause(make_daemon, tmp_path, broken_module, expected):
    daemon = make_daemon()
    (daemon.home / "daemon.log").write_text("ValueError: from an earlier daemon\n")
    # Only the daemon imports uvloop.
    (tmp_path / "uvloop.py").write_text(broken_module)
    done = daemon.cli("run", "-c", "1", env=daemon.env | {"PYTHONPATH": str(tmp_path)}, cwd=tmp_path / "..")
    assert done.returncode == 125
    assert expected in done.stderr.splitlines()[0]
    assert "earlier daemon" not in done.stderr


def test_a_user_who_may_not_make_namespaces_is_told_so_by_the_start_and_by_doctor(tmp_path):
    # The limit is that of the test's own namespace, and the one in which vmpool runs uses it up.
    limited = (
        'echo 1 >/proc/sys/user/max_user_namespaces && exec unshare --map-user=1000 --map-group=1000 "$@"'
    )
    as_user = ["unshare", "--map-root-user", "sh", "-c", limited, "sh", *VMPOOL]
    env = {"HOME": str(tmp_path), "VMPOOL_HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    options = {"env": env, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    line = only_line(subprocess.run([*as_user, "run", "-c", "1"], **options))
    assert "A daemon without root needs user namespaces" in line
    assert "sudo vmpool service install" in line
    assert (
        "warning user namespaces: A daemon without" in subprocess.run([*as_user, "doctor"], **options).stdout
    )


@pytest.mark.parametrize("command", [["serve"], ["setup"], ["mcp"], ["run", "-c", "1"]], ids=" ".join)
def test_bad_configuration_is_named(make_daemon, command):
    line = only_line(make_daemon({"default": {"memory_mb": 1}}).cli(*command))
    assert "pools.default.memory_mb is not a known key. Did you mean memory_mib?" in line


def test_a_missing_binary_is_named(make_daemon):
    daemon = make_daemon(gvisor={"binary": "/nowhere/runsc"})
    assert "gvisor.binary is /nowhere/runsc, which is not an executable file. Correct" in only_line(
        daemon.cli("serve")
    )
    assert "daemon" not in daemon.cli("audit", "tail").stdout
    report = daemon.cli("doctor")
    assert report.returncode == 1
    assert "Correct the path" in report.stdout
    assert "is not runsc" in only_line(make_daemon(gvisor={"binary": "/bin/true"}).cli("serve"))


@pytest.mark.parametrize("command", ["setup", "service install", "token list"])
def test_without_root_the_remedy_is_sudo(tmp_path, command):
    # Python may lie where other users cannot read, so only the user id that vmpool sees is changed.
    as_user = ["unshare", "--map-user=1000", "--map-group=1000", *VMPOOL, *command.split()]
    env = {"HOME": str(tmp_path), "VMPOOL_HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    line = only_line(
        subprocess.run(as_user, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    )
    assert "needs root" in line
    assert "sudo" in line


def test_firecracker_without_kvm_is_refused_and_never_falls_back(make_daemon):
    daemon = make_daemon({"default": {"runtime": "firecracker"}})
    line = only_line(in_private_mounts(daemon, "mount -t tmpfs none /dev && touch /dev/null", "serve"))
    assert "this host has no /dev/kvm. Use another host, or set runtime" in line


@pytest.mark.parametrize(
    ("variable", "size", "command"),
    [("HOME", "4k", "serve"), ("HOME", "1m", "serve"), ("CACHE", "1m", "setup")],
)
def test_a_full_disk_is_named(make_daemon, tmp_path, variable, size, command):
    daemon = make_daemon(gvisor={"binary": str(runsc())})
    daemon.env[f"VMPOOL_{variable}"] = str(tmp_path)
    done = in_private_mounts(daemon, f"mount -t tmpfs -o size={size} none {tmp_path}", command)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "the disk is full" in done.stderr.splitlines()[-1]
    assert "Free some space" in done.stderr.splitlines()[-1]


def test_mcp_before_setup_says_to_run_setup(make_daemon, tmp_path):
    daemon = make_daemon()
    done = daemon.cli("mcp", env=daemon.env | {"VMPOOL_CACHE": str(tmp_path)})
    assert "Run `vmpool setup`" in only_line(done)
    assert done.stdout == ""


def test_a_read_only_tmp_does_not_keep_machines_from_being_removed(make_daemon):
    daemon = make_daemon()
    own = f"mount --bind {daemon.home} {daemon.home}"
    done = in_private_mounts(
        daemon,
        f"{own} && mount --rbind /tmp /tmp && mount -o remount,bind,ro /tmp",
        "serve",
        "--on-demand",
        "0.2",
    )
    assert (done.returncode, daemon.machines()) == (0, set()), done.stderr
