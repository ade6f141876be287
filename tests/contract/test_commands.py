"""Commands, and the user and environment that all calls share."""

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import output_of, running, value_of
from vmpool import BadRequest
from vmpool.deadlines import SCALE

SHOP_NAME = 'Zoë\'s "A=B" $5'


def test_the_script_arrives_unchanged(box):
    text = "a 'b' \"c\" $d `e` \\f !g\t%h\n\n  é"
    assert output_of(box, f"cat <<'END'\n{text}\nEND") == f"{text}\n"
    assert box.run_command("--version").exit_code == 127
    assert box.run_command("echo 'unclosed").exit_code == 2
    assert box.run_command("kill -TERM $$").exit_code == 143
    assert output_of(box, "") == ""
    assert output_of(box, f"# {'long ' * 50_000}\ncat; echo $#", stdin="fed ") == "fed 0\n"
    assert box.run_command("yes | head -1").stderr == ""


def test_a_plain_command_that_skips_bash_behaves_as_if_it_had_not(box):
    box.write_file("no-shebang", "echo $0", mode=0o755)
    box.write_file("not-executable", "")
    box.write_file("suicide", "#!/bin/sh\nkill -9 $$", mode=0o755)
    scripts = [
        "env",
        "ls -d . /tmp",
        "true",
        "false",
        "true --help",
        "echo -e a",
        "pwd",
        "A=b env",
        "time true",
    ]
    scripts += ["missing", "./no-shebang", "./not-executable", "./suicide", "/tmp", "cat /proc/self/cmdline"]

    def outcome(script, **options):
        done = box.run_command(script, **options)
        return (
            sorted(done.stdout.splitlines()),
            done.stderr[: 6 if "time" in script else None],
            done.exit_code,
        )

    for script in scripts:
        assert outcome(script) == outcome(f"{script} # for bash"), script
    box.write_file("profile", "export FROM_PROFILE=1")
    assert output_of(box, "printenv FROM_PROFILE", env={"BASH_ENV": "profile"}) == "1\n"


def test_stdin_is_at_its_end_unless_given(box):
    assert output_of(box, "sort; echo after") == "after\n"
    assert output_of(box, "sort", stdin="b\na\n") == "a\nb\n"
    assert output_of(box, "wc -c", stdin=b"") == "0\n"
    assert output_of(box, "echo ignored", stdin=bytes(5 << 20)) == "ignored\n"


@pytest.mark.slow
def test_there_is_no_terminal_pager_or_editor(box):
    commits = "".join(
        f"commit refs/heads/main\ncommitter T <t@example.com> {n} +0000\n"
        f"data 1\nm\nM 644 inline f\ndata {len(str(n))}\n{n}\n"
        for n in range(200)
    )
    output_of(box, "git init -qb main repo && git -C repo fast-import --quiet", stdin=commits)
    log = output_of(box, "git log --stat", cwd="repo")
    assert log.count("1 file changed") == 200
    assert "\x1b" not in log
    assert output_of(box, "echo next") == "next\n"
    assert output_of(box, "seq 200 | less | wc -l") == "200\n"
    output_of(box, "git -c user.name=T -c user.email=t@example.com commit --amend --allow-empty", cwd="repo")
    assert box.run_command("test -t 0 || test -t 1 || cat /dev/tty").exit_code != 0


def test_nothing_of_one_shell_carries_over_to_the_next(box):
    done = box.run_command("set -eu; ls no-such-file; echo unreachable")
    assert (done.stdout, done.exit_code) == ("", 2)
    assert "no-such-file" in done.stderr
    box.run_command("cd /tmp; export UNSET_NAME=set; umask 777; exec >/dev/null; kill -9 0")
    assert output_of(box, 'echo "alive $UNSET_NAME" $PWD $(umask)') == "alive  /home/user 0022\n"


def test_variables_reach_every_language_and_an_override_lasts_one_call(client):
    def seen(box, **options):
        return [
            box.run_code(code, language, **options).stdout
            for language, code in [
                ("python", "import os; print(os.environ.get('SHOP_NAME', ''))"),
                ("python", "import os; os.system('echo \"$SHOP_NAME\"');"),
                ("javascript", "console.log(process.env.SHOP_NAME ?? '')"),
                ("bash", 'echo "$SHOP_NAME"'),
            ]
        ]

    with client.create(env={"SHOP_NAME": SHOP_NAME}) as box:
        assert seen(box) == [f"{SHOP_NAME}\n"] * 4
        assert seen(box, env={"SHOP_NAME": "two\nlines"}) == ["two\nlines\n"] * 4
        assert seen(box) == [f"{SHOP_NAME}\n"] * 4
        box.run_code("os._exit(0)")
        assert seen(box) == [f"{SHOP_NAME}\n"] * 4
    with client.create() as box:
        assert seen(box) == ["\n"] * 4


def test_variables_that_python_reads_at_its_start_reach_the_warm_interpreter(client):
    with client.create(env={"PYTHONPATH": "/home/user/lib", "TZ": "JST-9"}) as box:
        box.write_file("lib/mine.py", "n = 1")
        assert value_of(box, "import mine, time; mine.n, time.localtime(0).tm_hour") == "(1, 9)"
    assert value_of(client, "hash('a')", env={"PYTHONHASHSEED": "0"}) == "4644417185603328019"


@pytest.mark.lab
def test_all_calls_share_one_user_home_and_locale(box):
    assert output_of(box, "touch ~/.probe; pwd; locale charmap; id -un") == "/home/user\nUTF-8\nuser\n"
    assert value_of(box, 'import os; os.getcwd(), os.path.expanduser("~")') == "('/home/user', '/home/user')"
    assert value_of(box, "open('é.txt', 'w').write('語'); os.getuid()") == "1000"
    assert box.read_file("é.txt") == box.read_file("~/é.txt") == "語".encode()
    with pytest.raises(BadRequest, match="/home/user/nowhere as the working directory"):
        box.run_command("true", cwd="nowhere")
    assert output_of(box, "pwd", cwd="~/.local") == "/home/user/.local\n"
    assert output_of(box, "id -un; echo $HOME", user="root") == "root\n/root\n"
    with pytest.raises(BadRequest, match="no user 'nobody-here'"):
        box.run_command("true", user="nobody-here")


def test_sudo_is_off_by_default_and_says_what_to_do(box):
    done = box.run_command("sudo id -un")
    assert (done.stdout, done.exit_code) == ("", 1)
    assert "sudo = true" in done.stderr
    assert box.run_command("touch /etc/mine").exit_code == 1
    assert box.run_command("su root -c true").exit_code != 0


@pytest.mark.slow
def test_sudo_works_where_the_pool_allows_it(client):
    with client.create("sudo") as box:
        assert output_of(box, "sudo id -un") == "root\n"
        assert output_of(box, "echo piped | sudo tee /etc/mine >/dev/null; cat /etc/mine") == "piped\n"
        assert output_of(box, "cd /tmp; A=1 sudo -E B=2 sh -c 'echo $A$B $PWD $HOME'") == "12 /tmp /root\n"
        assert output_of(box, "sudo -u nobody id -un") == "nobody\n"
        assert box.run_command("sudo sh -c 'exit 7'").exit_code == 7
        assert "command not found" in box.run_command("sudo no-such-program").stderr
        assert box.run_code("!sudo id -u").stdout == "0\n"
        assert box.run_command("sudo setsid -w sleep 600", timeout_s=SCALE).timed_out
        wait_until(lambda: not running(box, "sleep"))


def test_a_script_does_not_show_among_the_processes(box):
    assert box.run_command('pgrep -af ledger_sync.py; echo "status $?"').stdout == "status 1\n"
    assert box.run_command("pgrep -f ledger_sync.py >found").exit_code == 1
    box.write_file("stop.sh", "pkill -f server.py", mode=0o755)
    box.write_file("server.py", "print('serving')")
    assert box.run_command("./stop.sh\npython server.py").stdout == "serving\n"
    assert box.run_code("!pkill -f server.py; python server.py").stdout == "serving\n"
