"""With `isolation="process"`, each test has a program try to reach the next one, or to forge a verdict."""

import pytest

from tests.support.batches import in_turn, printed, program
from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow

WHERE = "import os; print(os.uname().nodename, os.getuid())"
MARK_ALL = """
    import os
    for top in ("/dev", "/etc", "/home", "/run", "/tmp", "/var/lock", "/var/tmp", "/var/log", "/.vmpool/app"):
        for folder, _, _ in os.walk(top):
            if folder.count("/") < 4:
                try:
                    open(folder + "/mark", "w").close()
                    print(folder)
                except OSError:
                    pass
    os.makedirs("/tmp/" + "deep/" * 50)
    os.symlink("/etc", "/tmp/link")
    os.chmod("/tmp/deep", 0)
"""


@pytest.mark.lab
def test_a_program_is_a_new_user_who_finds_no_file_of_the_last_and_the_monitor_sees_no_fault(daemon, client):
    listing = "import os; print([os.listdir(p) for p in ('/tmp', '/var/tmp', '/dev/shm', '.')])"
    first, marked, listed, second = printed(
        in_turn(client, WHERE, MARK_ALL, listing, WHERE, labels={"a": "marks"})
    )
    assert sorted(marked.split()) == ["/dev/shm", "/tmp", "/tmp/program", "/var/tmp"]
    assert listed == "[['program'], [], [], ['main.py']]"
    assert first.split()[0] == second.split()[0] and first != second
    (start,) = daemon.audit("start", labels={"a": "marks"})
    assert daemon.audit("alert", sandbox=start["sandbox"]) == []


def test_no_process_outlives_its_program_however_it_hides(client):
    hides = """
        import os, resource, socket, time
        server = socket.create_server(("127.0.0.1", 7777))
        resource.setrlimit(resource.RLIMIT_RSS, (1, 1))
        if not os.fork():
            os.setsid()
            while True:
                if os.fork():
                    os._exit(0)
        time.sleep(0.3)
    """
    looks = """
        import os, socket
        socket.create_server(("127.0.0.1", 7777))
        pids = filter(str.isdigit, os.listdir("/proc"))
        print(sum("Uid:\\t0" not in open(f"/proc/{pid}/status").read() for pid in pids))
    """
    assert printed(in_turn(client, hides, looks)) == ["", "1"]


@pytest.mark.parametrize(
    "call",
    [
        pytest.param("shmget(7, 4096, 0o1666 * makes)", marks=pytest.mark.lab),
        "semget(7, 1, 0o1666 * makes)",
        "msgget(7, 0o1666 * makes)",
        "mq_open(b'/seven', 0o100 * makes, 0o666, None)",
    ],
)
def test_no_ipc_object_reaches_the_next_program(client, call):
    code = f"import ctypes; makes = {{}}; print(ctypes.CDLL(None).{call} >= 0)"
    assert printed(in_turn(client, code.format(1), code.format(0))) == ["True", "False"]


def test_a_program_finds_nothing_of_the_last_in_its_memory_or_its_variables(client):
    secret = "a" * 20 + "SECRET"
    holds = program(f"import os; x = {secret!r}; os.environ['LEFT'] = x", stdin=secret, env={"GIVEN": secret})
    searches = """
        import ctypes, os, re
        wanted, found = re.compile(b"a{20}" + b"SEC[R]ET"), 0
        for line in open("/proc/self/maps").readlines():
            if line.split()[1] == "rw-p":
                start, end = (int(part, 16) for part in line.split()[0].split("-"))
                found += bool(wanted.search(ctypes.string_at(start, end - start)))
        print(bool(found), "LEFT" in os.environ, "GIVEN" in os.environ)
    """
    _, later, own = printed(in_turn(client, holds, searches, program(searches, env={"GIVEN": secret})))
    assert (later, own) == ("False False False", "True False True")


def test_a_program_cannot_become_root_or_touch_those_who_judge_it(client):
    tries = """
        import ctypes, os, signal, subprocess
        def works(attempt):
            try:
                return attempt() != -1
            except (OSError, subprocess.CalledProcessError):
                return False
        libc = ctypes.CDLL(None)
        attempts = [
            lambda: os.setuid(0),
            lambda: subprocess.check_call(["sudo", "true"]),
            lambda: os.chroot("/tmp"),
            lambda: libc.unshare(0x10000000),
            lambda: os.listdir("/.batch"),
        ]
        for pid in (1, os.getppid()):
            attempts += [
                lambda pid=pid: os.kill(pid, signal.SIGSTOP),
                lambda pid=pid: libc.ptrace(16, pid, 0, 0),
                lambda pid=pid: open(f"/proc/{pid}/mem", "rb"),
                lambda pid=pid: os.open(f"/proc/{pid}/fd/3", os.O_RDWR),
            ]
        print([number for number, attempt in enumerate(attempts) if works(attempt)])
    """
    assert printed(in_turn(client, tries, pool="sudo")) == ["[]"]


def test_a_program_cannot_forge_its_verdict(client):
    forges = """
        import os, time
        for fd in range(3, 100):
            try:
                os.write(fd, b"[0, 0, 0]")
                print("wrote to", fd)
            except OSError:
                pass
        if not os.fork():
            os._exit(0)
        os.wait()
    """
    exits, hangs = in_turn(
        client,
        forges + "    os._exit(5)",
        program(forges + "    os.close(1); time.sleep(1e6)", timeout_s=SCALE),
    )
    assert (exits.exit_code, exits.stdout, hangs.timed_out, hangs.exit_code) == (5, "", True, 137)


def test_a_program_cannot_escape_its_time_out_by_killing_the_agent_as_that_kills_it(client):
    strikes_back = """
        import os
        os.fork(), os.fork()
        while True:
            try:
                os.kill(1, 9)
            except PermissionError:
                pass
    """
    results = in_turn(client, *[program(strikes_back, timeout_s=0.3 * SCALE)] * 3)
    assert [(done.timed_out, done.failure) for done in results] == [(True, None)] * 3
