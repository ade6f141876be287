"""Templates that a tenant builds through the daemon."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
import trustme

from tests.support.daemon import processes_naming, wait_until
from tests.support.guest import output_of
from tests.support.images import LOGIN, busybox, copy_image, layer, make_image, registry
from vmpool import AtCapacity, BadRequest, CallLost, NotAllowed
from vmpool.client import admin_calls
from vmpool.host import cgroups

pytestmark = pytest.mark.slow

POOL = {"template": "small", "min_ready": 0, "max_memory_mib": 2048}
STAMP = "busybox head -c 12 /dev/urandom | busybox base64"


@pytest.fixture
def make_own(make_daemon, add_small_template):
    def make(pool=(), **sections):
        daemon = make_daemon({"default": POOL | dict(pool)}, server={"listen": "127.0.0.1:0"}, **sections)
        add_small_template(daemon.home)
        return daemon

    return make


@pytest.fixture
def own(make_own):
    return make_own().start()


def builder_of(daemon, tenant="lab", **options):
    return daemon.remote(daemon.token("--tenant", tenant, "--allow-build"), **options)


def build(client, text, *arguments, name="task", **options):
    """Gives all that the build printed."""
    printed = []
    client.build_template(name, text, *arguments, on_output=lambda _, text: printed.append(text), **options)
    return "".join(printed)


def give_registry_settings(daemon, directory, text):
    """Makes them a drop-in file in an /etc/containers that only this daemon sees."""
    (directory / "registries.conf.d").mkdir(parents=True)
    (directory / "registries.conf.d/mirror.conf").write_text(text)
    script = 'mount --bind "$0" /etc/containers && exec "$@"'
    daemon.program = ["unshare", "--mount", "sh", "-c", script, directory, *daemon.program]


def workers_of(daemon):
    """Finds them by the folder of their logs, since they have another parent once the daemon has died."""
    found = []
    for pid in processes_naming("vmpool.building.worker\0"):
        with suppress(OSError):
            if Path(f"/proc/{pid}/fd/2").readlink().is_relative_to(daemon.home):
                found.append(pid)
    return found


def traces_of_builds(daemon):
    with closing(sqlite3.connect(daemon.home / "state.db")) as state:
        (tag,) = state.execute("SELECT tag FROM node").fetchone()
    groups = [path for parent in set(cgroups.parents()) for path in parent.glob(f"vmpool-build-sb{tag}*")]
    scratches = list(daemon.home.glob("tenants/*/scratch/*"))
    with daemon.client() as client:
        sandboxes = [box for box in client.list() if "build" in box.labels]
    return [*groups, *scratches, *sandboxes, *workers_of(daemon)]


def test_a_tenant_builds_a_template_and_starts_it_with_a_size_and_a_volume(own, tmp_path):
    files = {"app/main.txt": "hello\n", "app/.env": "SECRET", ".dockerignore": "\ufeff**/.env\r\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    text = "\ufeffFROM template://small\r\nARG WHO\r\nENV NAME=$WHO\r\nWORKDIR /task\r\n"
    text += "COPY app .\r\nRUN ls -A\r\n"
    with builder_of(own) as client:
        assert "RUN ls -A\nmain.txt\n" in build(client, text, tmp_path, {"WHO": "Zoë"})
        client.create_volume("prices", tmp_path / "app")
        box = client.create(template="task", memory_mib=2048, volumes={"/data": "prices"})
        assert output_of(box, "echo $NAME >name; cat main.txt") == "hello\n"
        box.pause()
        (listed,) = client.list_templates()
        client.remove_template("task")
        assert own.cli("prune").returncode == 0
        assert output_of(box, "cat name /data/main.txt") == "Zoë\nhello\n"
        assert (listed.name, box.template, box.memory_mib, client.list_templates()) == (
            "task",
            "task",
            2048,
            [],
        )
    assert traces_of_builds(own) == []
    assert {record["tenant"] for record in own.audit("call", method="run_command")} == {"lab"}


def test_a_build_runs_only_the_steps_after_the_last_that_is_unchanged(own):
    first = f"""FROM template://small
RUN mkdir -p /a/old /b /c && echo 1 >/a/old/file && echo 1 >/b/file && echo aaaa >/same && {STAMP} >/first
RUN busybox mv /a/old /a/new && rm -r /b /bin/httpd && busybox ln -s /a /b && busybox ln /first /c/linked
RUN echo bbbb >/same && busybox chown 7:8 /c && busybox chmod 4750 /c && echo 'ran' 'three'
RUN python3 -c "import mmap; file = open('/same', 'r+b'); mmap.mmap(file.fileno(), 0)[:1] = b'c'"
"""
    look = "cat /first /same; ls /b/ /b/new /bin/h*; stat -c '%u:%g %a %h' /c /c/linked"
    with builder_of(own) as client:
        with pytest.raises(BadRequest, match=r"line 6, `RUN echo why; exit 3`.*exit code 3.*\n  why"):
            build(client, f"{first}RUN echo why; exit 3")
        assert client.list_templates() == []
        printed = build(client, f"{first}RUN true")
        assert ("up to Containerfile, line 5: cached" in printed, "ran three" in printed) == (True, False)
        from_cache = client.create(template="task").run_command(look).stdout
        assert "step" not in build(client, f"{first}RUN true")
        assert "step 1" not in build(client, f"{first}RUN true\nRUN echo 1")
        assert client.create(template="task").run_command(look).stdout == from_cache
        assert "ran three" in build(client, f"{first}RUN true", no_cache=True)
        afresh = client.create(template="task").run_command(look).stdout
        assert afresh.split("\n")[1:] == from_cache.split("\n")[1:] != [""]
        assert (afresh == from_cache, "\ncbbb\n" in afresh) == (False, True)
    with builder_of(own, "other") as other:
        assert "cached" not in build(other, f"{first}RUN true")


@pytest.mark.gvisor
def test_another_tenant_can_neither_see_nor_use_a_template(make_own):
    daemon = make_own({"template": "python"}).start()
    with daemon.client(daemon.token("--tenant", "lab", "--allow-build", "--admin")) as admin:
        admin.build_template("small", "FROM template://small\nENV OWNER=lab")
        admin.build_template("mine", "FROM template://small")
    with builder_of(daemon) as client, builder_of(daemon, "other") as other:
        assert output_of(client.create(template="mine"), "echo $OWNER") == "lab\n"
        assert other.list_templates() == []
        for name in ("mine", "small", "../small"):
            with pytest.raises(BadRequest, match="has no template"):
                other.build_template("copy", f"FROM template://{name}")
        with pytest.raises(BadRequest, match="has no template `mine`"):
            other.create(template="mine")
        with pytest.raises(BadRequest, match="You have no template"):
            other.remove_template("lab/mine")
        end_user = daemon.client(client.create_token(labels={"user": "one"}))
        with end_user, pytest.raises(BadRequest, match="has no template `mine`"):
            end_user.create(template="mine")
    with (
        daemon.client(daemon.token("--tenant", "lab")) as plain,
        pytest.raises(NotAllowed, match="allow-build"),
    ):
        plain.build_template("task", "FROM scratch")
    with daemon.client() as root:
        assert root._transport.send(admin_calls.baseline("mine", False))["sandboxes"] == 0


@pytest.mark.gvisor
def test_a_bad_request_gets_a_clear_error_and_leaves_nothing(own, tmp_path):
    (tmp_path / "secret").mkdir()
    (tmp_path / "secret/the-hosts-file").touch()
    links = layer(tmp_path / "links", {"out": str(tmp_path / "secret")})
    small = "FROM template://small\n"
    refused = [
        ((f"{small}RNU true",), {}, "line 2, `RNU true`: vmpool does not know"),
        (("RUN true",), {}, "FROM must come first"),
        ((b"FROM caf\xe9",), {}, "line 1 is not UTF-8"),
        (("#" * (2 << 20),), {}, "larger than the limit of 1 MiB"),
        ((small + "ENV a=b\n" * 1000,), {}, "more than 1000 instructions"),
        ((f"{small}COPY absent /",), {}, "nothing matches absent"),
        ((f"{small}COPY out /", links), {}, "leads out of the build's context"),
        ((f"{small}COPY out/* /", links), {}, r"nothing matches out/\*\.$"),
        ((small, layer(tmp_path / "up", {"../escaped": b""})), {}, "leads out of the archive's folder"),
        ((small,), {"memory_mib": 2049}, "at most 2048.*max_memory_mib"),
        ((small,), {"pool": "none"}, "no pool `none`"),
    ]
    with builder_of(own) as client:
        for arguments, options, problem in refused:
            with pytest.raises(BadRequest, match=problem):
                client.build_template("task", *arguments, **options)
        for name, problem in (("python", "built in"), ("../task", "Bad name")):
            with pytest.raises(BadRequest, match=problem):
                client.build_template(name, small)
        assert [path for path in own.home.glob("tenants/**/*") if not path.is_dir()] == []
        with pytest.raises(BadRequest, match=r"not saved.*start command"):
            client.build_template("task", small, start="exit 1", ready="false")
        assert (client.list_templates(), traces_of_builds(own)) == ([], [])


@pytest.mark.gvisor
def test_a_pull_has_the_pools_network_and_only_the_tenants_logins(make_own, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("images.test", "other.test").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "tls.pem"
    )
    with registry(tmp_path, tls_pem=tmp_path / "tls.pem") as (address, logins):
        push = ("--dest-tls-verify=false", "--dest-creds", LOGIN)
        copy_image(*push, make_image(tmp_path, [busybox()], "--config.env=A=1"), f"docker://{address}/app:1")
        allowed, other = (address.replace("127.0.0.1", name) for name in ("images.test", "other.test"))
        logins.write_text(logins.read_text().replace(address, allowed))
        addresses = dict.fromkeys(("images.test", "other.test"), "127.0.0.1")
        network = {"addresses": addresses, "ca_file": str(tmp_path / "ca.pem")}
        daemon = make_own({"allow": [allowed, address]}, network=network)
        daemon.env["REGISTRY_AUTH_FILE"] = str(logins)
        mirror = f'[[registry]]\nlocation = "{allowed}/far"\nmirror = [{{location = "{allowed}"}}]\n'
        give_registry_settings(daemon, tmp_path / "containers", mirror)
        login = tuple(LOGIN.split(":"))
        with builder_of(daemon.start()) as client:
            for host, given, problem in (
                (allowed, {other: login}, "unauthorized"),
                (other, {other: login}, "(?s)Cannot read the image.*other.test.*images.test"),
                (address, {address: login}, "connection refused"),
            ):
                with pytest.raises(BadRequest, match=problem):
                    client.build_template("task", f"FROM {host}/app:1", logins=given)
            text = f"FROM {allowed}/far/app:1\nRUN echo $A >/a; ! wget -q http://{other}/"
            assert "403" in build(client, text, logins={allowed: login})
            assert output_of(client.create(template="task"), "cat /a") == "1\n"
            with pytest.raises(BadRequest, match="unauthorized"):
                client.build_template("task", text)
    assert LOGIN.split(":")[1] not in "".join(path.read_text() for path in daemon.home.glob("audit/*"))
    assert traces_of_builds(daemon) == []


@pytest.mark.gvisor
def test_a_build_stays_within_its_tenants_quotas(make_own):
    quota = {"max_stored_mib": 24, "max_sandboxes": 1, "requests_per_s": 5}
    daemon = make_own(tenants={"lab": quota}).start()

    def with_file(mib):
        busybox = "COPY --from=template://small /bin /bin"
        return f"FROM scratch\n{busybox}\nRUN busybox head -c {mib << 20} /dev/urandom >/noise"

    with builder_of(daemon) as client:
        size = client.build_template("task", with_file(12)).size
        with pytest.raises(NotAllowed, match="left of your quota of 24 MiB"):
            client.build_template("second", with_file(13))
        with pytest.raises(NotAllowed, match="grew past 4 times"):
            client.build_template("task", with_file(300))
        assert [path.stat().st_size for path in daemon.home.glob("tenants/*/images/*")].count(size) == 1
        assert client.build_template("task", with_file(13)).size > size
    assert sum(path.stat().st_size for path in daemon.home.glob("tenants/*/images/*")) <= 24 << 20


@pytest.mark.gvisor
def test_a_containerfile_that_takes_for_ever_to_read_holds_up_nobody(make_own):
    daemon = make_own(limits={"timeout_s": 5, "max_timeout_s": 5}).start()
    text = f"FROM scratch\nENV A={'a' * 200}\nENV B=${{A##{'*a' * 20}b}}"
    with builder_of(daemon) as client, ThreadPoolExecutor() as threads:
        building = threads.submit(client.build_template, "task", text)
        wait_until(lambda: workers_of(daemon))
        wait_until(lambda: any("vmpool-build-" in str(trace) for trace in traces_of_builds(daemon)))
        assert client.list_templates() == []
        with pytest.raises(BadRequest, match="not done within 5 s"):
            building.result()
    assert traces_of_builds(daemon) == []


@pytest.mark.gvisor
@pytest.mark.parametrize("ending", ["caller leaves", "revoked", "stop", "crash"])
def test_a_build_that_is_cut_short_leaves_nothing_running(own, ending):
    begun, token = threading.Event(), own.cli("token", "create", "lab", "--allow-build").stdout.strip()

    def on_output(stream, _):
        if stream == "stdout":
            begun.set()
            if ending == "caller leaves":
                raise KeyboardInterrupt

    text = "FROM template://small\nRUN echo begun; sleep 600"
    with own.client(token, reconnect_s=0) as client, ThreadPoolExecutor() as threads:
        building = threads.submit(client.build_template, "task", text, on_output=on_output)
        wait_until(lambda: begun.is_set() or building.done())
        action, error = {
            "caller leaves": (lambda: None, KeyboardInterrupt),
            "revoked": (lambda: own.cli("token", "revoke", "lab"), NotAllowed),
            "stop": (lambda: own.stop(pause=True), (AtCapacity, CallLost)),
            "crash": (own.crash, CallLost),
        }[ending]
        action()
        assert isinstance(building.exception(), error)
    if ending in ("stop", "crash"):
        own.start()
    wait_until(lambda: not traces_of_builds(own), 60)


@pytest.mark.gvisor
def test_builds_at_once_take_turns_and_equal_ones_run_their_steps_once(own):
    text = f"FROM template://small\nRUN {STAMP} | busybox tee /stamp"
    with builder_of(own) as client, ThreadPoolExecutor(5) as threads:
        printed = list(threads.map(lambda name: build(client, f"{text} # {name}", name=name), "aaabc"))
        assert [each.name for each in client.list_templates()] == ["a", "b", "c"]
    assert (sum("step 1" in each for each in printed), traces_of_builds(own)) == (3, [])
