"""The `vmpool` command, against a running daemon."""

import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import sys
import termios

import pytest

from tests.support.daemon import VMPOOL, wait_until
from tests.support.guest import running

SCRIPT = '# -*- coding: {} -*-\nimport sys\nif __name__ == "__main__":\n    print("café", sys.argv[1:])\n'


def outcome(done):
    return done.stdout, done.returncode


def test_run_passes_on_output_and_exit_status(daemon):
    assert outcome(daemon.cli("run", "-c", "print('a'); 6 * 7")) == ("a\n42\n", 0)
    assert outcome(daemon.cli("run", "-c", "raise SystemExit(3)")) == ("", 3)
    assert outcome(daemon.cli("run", "-l", "bash", "-e", "A=b=c", "-", input="echo $A; exit 4")) == (
        "b=c\n",
        4,
    )
    assert outcome(daemon.cli("run", "--timeout", "0.2", "-c", "while True: pass")) == ("", 124)
    assert outcome(daemon.cli("run", "-c", "import os; os.write(1, b'\\xff\\0');", text=False)) == (
        b"\xff\0",
        0,
    )
    failed = daemon.cli("run", "-c", "raise ValueError('\\x1b[2J')")
    assert failed.returncode == 1
    assert failed.stderr.endswith("ValueError: \\x1b[2J\n")
    assert outcome(daemon.cli("run", "--pool", "nowhere", "-c", "1")) == ("", 125)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.py", SCRIPT.format("utf-8").encode()),
        ("notepad.py", SCRIPT.format("utf-8").replace("\n", "\r\n").encode("utf-8-sig")),
        ("powershell.py", SCRIPT.format("utf-8").replace("\n", "\r\n").encode("utf-16")),
        ("my $cript; é.py", SCRIPT.format("latin-1").encode("latin-1")),
        ("notepad.sh", "#!/bin/bash\r\nif true; then\r\n echo \"café ['$1']\"\r\nfi\r\n".encode("utf-8-sig")),
        (
            "notepad.js",
            "#!/usr/bin/env node\r\nconsole.log(`café ['${process.argv[2]}']`)".encode("utf-8-sig"),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_run_takes_scripts_as_people_save_them(daemon, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert outcome(daemon.cli("run", tmp_path / name, "--a b")) == ("café ['--a b']\n", 0)


def test_run_refuses_a_script_whose_encoding_it_would_have_to_guess(daemon, tmp_path):
    (tmp_path / "old.py").write_bytes(b"\n\nprint('caf\xe9')")
    assert "Save it as UTF-8" in daemon.cli("run", tmp_path / "old.py").stderr


def test_a_sandbox_is_created_listed_used_and_killed(daemon):
    sandbox_id = daemon.cli("create", "-e", "A=b", "--label", "note=\x1b[2Jx").stdout.strip()
    listing = daemon.cli("ls").stdout
    assert sandbox_id in listing
    assert "note=\\x1b[2Jx" in listing
    assert json.loads(daemon.cli("status", "--json").stdout)["pools"]["default"]["sandboxes"] == 1
    assert outcome(daemon.cli("exec", sandbox_id, "echo $A; exit 2")) == ("b\n", 2)
    assert outcome(daemon.cli("exec", sandbox_id, "--", "echo", "-n", "$A; b")) == ("$A; b", 0)
    assert outcome(daemon.cli("exec", "-i", "-u", "root", sandbox_id, "cat; id -u", input="in ")) == (
        "in 0\n",
        0,
    )
    assert daemon.cli("kill", sandbox_id).returncode == 0
    gone = daemon.cli("exec", sandbox_id, "true")
    assert gone.returncode == 125
    assert "it was killed on request" in gone.stderr
    assert json.loads(daemon.cli("ls", "--json").stdout) == []


def test_an_interrupt_stops_the_command(daemon, box):
    with subprocess.Popen([*VMPOOL, "exec", box.id, "sleep 600"], env=daemon.env) as process:
        wait_until(lambda: running(box, "sleep"))
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    wait_until(lambda: not running(box, "sleep"))


def test_shell_is_a_terminal_that_follows_its_window(daemon, box):
    ours, theirs = os.openpty()
    screen = bytearray()

    def shows(keys, wanted):
        os.write(ours, keys)
        while select.select([ours], [], [], 0.1)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return wanted in screen

    before = termios.tcgetattr(theirs)
    with subprocess.Popen([*VMPOOL, "shell", box.id], env=daemon.env, stdin=theirs, stdout=theirs) as shell:
        wait_until(lambda: shows(b"", b"user@sandbox-"))
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 33, 99, 0, 0))
        shell.send_signal(signal.SIGWINCH)
        wait_until(lambda: shows(b"stty size\r", b"33 99"))
        os.write(ours, b"exit 5\r")
    assert (shell.returncode, termios.tcgetattr(theirs)) == (5, before)
    os.close(ours)
    os.close(theirs)


def test_doctor_finds_a_working_host_healthy(daemon):
    report = json.loads(daemon.cli("doctor", "--json").stdout)
    assert report["ok"]
    assert all(finding["remedy"] for finding in report["findings"] if finding["level"] != "ok")


def test_the_client_and_the_command_import_nothing_heavy():
    heavy = "{'asyncio', 'mcp', 'pydantic', 'pyroute2', 'requests', 'sqlite3', 'uvloop'}"
    check = f"import sys, vmpool.cli; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"
