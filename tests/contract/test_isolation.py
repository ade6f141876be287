"""A sandbox is a fresh clone of the snapshot, and sees nothing of its siblings or of the host."""

import os
import socket
import time
from pathlib import Path

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import error_of, output_of, value_of
from vmpool.deadlines import SCALE


@pytest.mark.lab
def test_a_sandbox_comes_from_the_snapshot_and_not_from_a_boot(daemon, client):
    # An interpreter draws the key of its string hash once, as it starts.
    key = "hash('snapshot')"
    boots = daemon.log().count("Booting")
    with client.create() as first, client.create() as second:
        assert value_of(first, key) == value_of(second, key)
        assert value_of(first, key, context="started afresh") != value_of(first, key)
        assert output_of(first, "hostname") != output_of(second, "hostname")
    assert daemon.log().count("Booting") == boots == 1


@pytest.mark.lab
@pytest.mark.slow
def test_clones_draw_different_random_numbers_from_the_first_draw(client):
    draw = (
        "import os, random, uuid, numpy; "
        "print(random.getrandbits(64), numpy.random.rand(), uuid.uuid4(), os.urandom(8).hex())"
    )
    rows = [client.run_code(draw).stdout.split() for _ in range(8 if SCALE == 1 else 3)]
    assert [len(set(column)) for column in zip(*rows, strict=True)] == [len(rows)] * 4
    assert value_of(client, "import random; random.seed(1); random.random()") == "0.13436424411240122"


@pytest.mark.slow
def test_clones_draw_different_random_numbers_in_javascript_and_the_shell(client):
    rows = []
    for _ in range(8):
        with client.create() as box:
            rows.append([value_of(box, "Math.random()", "javascript"), output_of(box, "echo $RANDOM$RANDOM")])
    assert [len(set(column)) for column in zip(*rows, strict=True)] == [8, 8]


@pytest.mark.lab
@pytest.mark.slow
def test_the_clock_is_right_in_a_clone_of_an_old_snapshot_that_idled_in_the_pool(daemon, client):
    wait_until(lambda: daemon.pool()["ready"] and not daemon.pool()["starting"])
    # Longer than the error that is allowed, so a clock that stood still in either place would show.
    time.sleep(2)
    for pool in ("default", "sudo"):
        with client.create(pool) as box:
            before = time.time()
            guest_time = float(output_of(box, "date +%s.%N"))
            assert before - 1 < guest_time < time.time() + 1


@pytest.mark.lab
def test_nothing_of_one_sandbox_is_visible_in_another(client):
    look = (
        "cat /etc/secret /home/user/secret /tmp/secret /dev/shm/secret; ls -d /usr/bin/curl; pgrep -a sleep;"
        "echo $SECRET; (echo >/dev/tcp/127.0.0.1/8123) 2>/dev/null && echo listening"
    )
    with client.create(env={"SECRET": "s"}) as first, client.create() as beside:
        output_of(
            first,
            "echo s | tee /etc/secret /home/user/secret /tmp/secret /dev/shm/secret; "
            "rm /usr/bin/curl; sleep 600 &",
            user="root",
        )
        value_of(first, "import socket; secret = socket.create_server(('', 8123))")
        assert first.run_command(look).stdout.count("s\n") == 5
        assert "listening" in first.run_command(look).stdout
        assert beside.run_command(look).stdout == "/usr/bin/curl\n\n"
    with client.create() as following:
        assert following.run_command(look).stdout == "/usr/bin/curl\n\n"
        assert error_of(following, "secret").name == "NameError"


@pytest.mark.lab
def test_nothing_of_the_host_is_visible_even_to_root(daemon, box, tmp_path):
    (tmp_path / "secret").write_text("of the host")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "refused" in box.run_command(f"echo >/dev/tcp/127.0.0.1/{port}").stderr
    for path in (
        tmp_path / "secret",
        daemon.socket,
        f"/proc/1/root{tmp_path}",
        f"/.vmpool/../..{tmp_path}",
        "/dev/kvm",
    ):
        assert box.run_command(f"test -e {path}", user="root").exit_code == 1
    told = output_of(
        box,
        "cat /proc/[0-9]*/{cmdline,environ} /proc/{cmdline,version,mounts} "
        "/etc/{hosts,hostname,resolv.conf} 2>/dev/null; env",
        user="root",
    )
    for fact in (str(daemon.home), "VMPOOL_", "pytest", os.uname().release, os.environ["PATH"]):
        assert fact not in told
    assert output_of(box, "hostname").strip() != socket.gethostname()


@pytest.mark.lab
def test_no_link_leads_out_of_the_runtimes_namespace(daemon, box):
    devices = Path(f"/proc/{daemon.record_of(box)['pid']}/net/dev").read_text().splitlines()[2:]
    assert {line.split(":")[0].strip() for line in devices} <= {"lo", "tap0"}
    assert output_of(box, "tail -n +3 /proc/net/dev | cut -d: -f1").split() in (["lo"], ["lo", "eth0"])


@pytest.mark.lab
def test_root_cannot_change_the_images_that_clones_share(box):
    for attempt in (
        "touch /.vmpool/mine",
        "echo >>/.vmpool/bin/sudo",
        "touch /.vmpool/tunnel/mine",
        "umount -l /.vmpool",
        "echo >/dev/vdb && test -b /dev/vdb",
    ):
        assert box.run_command(attempt, user="root").exit_code != 0, attempt
