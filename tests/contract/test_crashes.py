"""When a machine fails, its caller and the log are told the cause."""

import os
import signal

import pytest

from tests.support.assets import runsc
from tests.support.daemon import wait_until
from tests.support.guest import value_of
from tests.support.saved import directory_of, rewrite_manifest
from tests.support.service import call, service_of
from vmpool import HostError, SandboxGone
from vmpool.host.programs import version_text
from vmpool.runtimes.gvisor import bundle
from vmpool.saved.checksums import checksum
from vmpool.saved.manifest import Manifest

WRECK_THE_AGENT = """
with open("/proc/1/mem", "r+b", buffering=0) as memory:
    (stack,) = (line for line in open("/proc/1/maps") if "[stack]" in line)
    start, end = (int(address, 16) for address in stack.split()[0].split("-"))
    memory.seek(start)
    memory.write(bytes(end - start))
"""


def crash_after(box, strike):
    with pytest.raises(SandboxGone) as gone:
        box.run_command("echo begun; sleep 600", on_output=lambda *_: strike())
    assert gone.value.reason == "crashed"
    return str(gone.value)


@pytest.mark.lab
@pytest.mark.firecracker
def test_a_guest_kernels_panic_is_quoted(daemon, client):
    box = client.create(pool="sudo")
    box.write_file("/tmp/wreck.py", WRECK_THE_AGENT)
    with pytest.raises(SandboxGone) as gone:
        # The agent sleeps, and meets its wrecked stack only when there is output to pass on.
        box.run_command("python3 /tmp/wreck.py && echo wrecked && sleep 600", user="root")
    said = "exited with status 0 (the guest's kernel panicked or rebooted), and printed: Kernel panic - not"
    assert said in str(gone.value)
    assert f"WARNING Sandbox {box.id} ended: its machine {said}" in daemon.log()
    assert "Call Trace:" in daemon.log()


@pytest.mark.gvisor
async def test_a_sentrys_panic_is_quoted(make_daemon, monkeypatch, caplog):
    monkeypatch.setattr(bundle, "FLAGS", (*bundle.FLAGS, f"--panic-signal={signal.SIGUSR2.value}"))
    async with service_of(make_daemon()) as service:
        sandbox_id = (await call(service, "create"))["id"]
        guest = service.local.sandboxes.resident[sandbox_id].guest
        guest.unsuspend()
        os.kill(guest.machine.record["pid"], signal.SIGUSR2)
        with pytest.raises(SandboxGone, match="and printed: panic: Signal-induced panic"):
            await call(service, "run_command", sandbox=sandbox_id, command="sleep 600")
    assert f"Sandbox {sandbox_id} ended: its machine" in caplog.text
    assert "sighandling" in caplog.text


@pytest.mark.gvisor
@pytest.mark.slow
def test_a_state_directory_with_a_colon_works_or_is_refused_by_name(make_daemon):
    daemon = make_daemon()
    daemon.env["VMPOOL_HOME"] = str(daemon.home / "a:b")
    done = daemon.cli("serve", "--on-demand", "0.1")
    if "release-" in version_text(runsc()):
        assert "its path holds a colon or a comma" in done.stderr
    else:
        assert done.returncode == 0, done.stderr


@pytest.mark.lab
@pytest.mark.firecracker
@pytest.mark.parametrize(
    ("number", "said"),
    [(signal.SIGKILL, "was killed by signal 9"), (signal.SIGBUS, "exited with status 149 (SIGBUS")],
)
def test_the_exit_status_tells_one_end_from_another(daemon, client, number, said):
    box = client.create()
    pid = daemon.record_of(box)["pid"]
    assert f"its machine {said}" in crash_after(box, lambda: os.kill(pid, number))


@pytest.mark.slow
def test_a_resume_that_fails_gives_the_runtimes_own_words_and_is_logged(make_daemon, runtime):
    daemon = make_daemon({"default": {"min_ready": 0}})
    with daemon.start().client() as client:
        box = client.create()
        box.pause()
        daemon.stop()
        # As if the runtime itself had written nonsense.
        directory = directory_of(daemon, box.id)
        file = directory / ("state" if runtime == "firecracker" else "checkpoint.img")
        file.write_bytes(b"nonsense" * 100)
        rewrite_manifest(
            directory, checksums=Manifest.read(directory).checksums | {file.name: checksum(file)}
        )
        daemon.start()
        said = {
            "firecracker": "Firecracker refused PUT /snapshot/load",
            "gvisor": "status 128.* printed: .*restoring container",
        }
        with pytest.raises(HostError, match=said[runtime]):
            value_of(box, "1")
        wait_until(lambda: f"ERROR Could not start sandbox {box.id}. Cannot start" in daemon.log())
