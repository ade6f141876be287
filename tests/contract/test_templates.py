"""Templates from images, Containerfiles and lists of packages."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.assets import CONTAINER_TOOLS
from tests.support.daemon import MEMORY_MIB
from tests.support.guest import output_of, value_of
from tests.support.images import (
    LOGIN,
    build,
    busybox,
    copy_image,
    layer,
    make_image,
    registry,
    run,
    small_python,
)
from tests.support.world import World
from vmpool import BadRequest, HostError
from vmpool.building import oci
from vmpool.images.kernel import KERNEL, guest_kernel

pytestmark = pytest.mark.slow

OWN = {"default": {"template": "own"}}


@pytest.fixture
def with_busybox(make_daemon, tmp_path_factory):
    """A daemon, not started yet, that has the template `small`."""
    daemon, directory = make_daemon(OWN), tmp_path_factory.mktemp("image")
    copy_image(make_image(directory, [busybox()]), f"docker-archive:{directory}/saved.tar:small")
    build(daemon, "--archive", (directory / "saved.tar").rename(directory / "small:1.tar"), name="small")
    return daemon


def test_an_image_from_a_private_registry_runs_code_with_its_settings(make_daemon, tmp_path):
    accounts = {"etc": None, "etc/passwd": b"app:x:1234:1234::/srv:/bin/sh\n", "old": b"", "srv": None}
    settings = ("--config.user=app", "--config.workingdir=/tmp", "--config.env=GREETING=Zoë's $5")
    image = make_image(tmp_path, [busybox() | accounts, small_python() | {".wh.old": b""}], *settings)
    (tmp_path / "warm.py").write_bytes("\ufeffimport colorsys\r\n".encode())
    daemon = make_daemon(OWN)
    with registry(tmp_path) as (address, logins):
        push = ("--dest-tls-verify=false", "--dest-creds", LOGIN, "--dest-compress-format=zstd")
        copy_image(image, f"dir:{tmp_path}/plain", "--dest-decompress")
        copy_image(*push, f"dir:{tmp_path}/plain", f"docker://{address}/team/app:1")
        stored = [path.read_bytes()[:4] for path in tmp_path.glob("registry/**/data")]
        assert stored.count(b"\x28\xb5\x2f\xfd") == 2
        source = ("--image", f"{address}/team/app:1", "--insecure")
        assert "--authfile" in build(daemon, *source, succeeds=False)
        assert "fetching" in build(daemon, *source, "--authfile", logins, "--warm-up", tmp_path / "warm.py")
    with daemon.start().client() as client, client.create() as box:
        facts = "import os, sys; os.getuid(), os.getcwd(), os.environ['GREETING'], 'colorsys' in sys.modules"
        assert value_of(box, facts) == """(1234, '/tmp', "Zoë's $5", True)"""
        box.write_file("here", "")
        assert output_of(box, "ls /tmp/here; echo ~; test ! -e /old") == "/tmp/here\n/srv\n"


@pytest.mark.gvisor
def test_a_signed_image_comes_by_its_digest_with_a_login_from_dockers_store(make_daemon, tmp_path):
    daemon, home = make_daemon(OWN), tmp_path / "home"
    with registry(tmp_path) as (address, _):
        push = ("--dest-tls-verify=false", "--dest-creds", LOGIN, f"--digestfile={tmp_path}/digest")
        copy_image(*push, make_image(tmp_path, [busybox()]), f"docker://{address}/app:1")
        digest = (tmp_path / "digest").read_text()
        user, password = LOGIN.split(":")
        login = json.dumps({"Username": user, "Secret": password})
        files = {
            ".docker/config.json": json.dumps({"auths": {address: {}}, "credsStore": "test"}),
            ".config/containers/registries.d/test.yaml": f"default-docker: {{sigstore: 'file://{home}'}}",
            # The first byte is that of an OpenPGP message. The default policy checks nothing more.
            f"app@{digest.replace(':', '=')}/signature-1": "\xa3",
            "docker-credential-test": f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {address}' ] && echo '{login}'",
        }
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text, "latin-1")
        source = ("--image", f"{address}/app:no-such-tag@{digest}", "--insecure")
        env = {"HOME": str(home), "PATH": f"{home}:{daemon.env['PATH']}"}
        assert "gave no login" in build(daemon, *source, env=env, succeeds=False)
        (home / "docker-credential-test").chmod(0o755)
        assert "fetching" in build(daemon, *source, env=env)
    with daemon.start().client() as client, client.create() as box:
        assert output_of(box, "echo hello") == "hello\n"


def test_a_musl_image_with_no_python_and_no_shell_runs_commands_and_files(make_daemon, tmp_path):
    source = (
        b'#include <stdio.h>\nint main(int n, char **a) { printf("%c from musl", fgetc(fopen(a[1], "r"))); }'
    )
    run("musl-gcc", "-xc", "-", "-o", tmp_path / "first", input=source)
    (loader,) = Path("/lib").glob("ld-musl-*")
    entries = {
        "lib": None,
        f"lib/{loader.name}": loader.resolve(),
        "bin": None,
        "bin/first": tmp_path / "first",
    }
    copy_image(make_image(tmp_path, [entries]), f"oci-archive:{tmp_path}/image.tar")
    daemon = make_daemon(OWN)
    build(daemon, "--archive", tmp_path / "image.tar")
    with daemon.start().client() as client, client.create() as box:
        box.write_file("/data/file", "x")
        assert output_of(box, "first /data/file") == "x from musl"
        with pytest.raises(BadRequest, match="no python3"):
            box.run_code("1")
        with pytest.raises(BadRequest, match="no shell"):
            box.run_command("first /data/file | first /dev/stdin")
        assert box.fork()[0].read_file("/data/file") == b"x"


CONTAINERFILE = """\
ARG BASE=small
FROM template://${BASE} AS tools
ARG WORD=default
RUN mkdir /out && echo "$WORD" >/out/word && \\
    # Not on the host.
    mkdir -p HOST && touch HOST/escaped
FROM template://small AS unused
RUN exit 1
FROM template://small
COPY <<ACCOUNTS /etc/passwd
app:x:1000:1000::/:/bin/sh
ACCOUNTS
ENV A="b c" PATH=/app/bin:$PATH
USER app
WORKDIR /app
COPY --from=tools /out/ built/
COPY --chown=app . .
COPY --chmod=755 greet.sh bin/greet
ADD packed.tar /opt/
RUN <<SCRIPT
id -u >who
echo "$A" >>who
SCRIPT
CMD ["ignored"]
"""


def test_a_containerfile_is_followed_in_a_sandbox_and_cached(with_busybox, tmp_path):
    daemon, context = with_busybox, tmp_path / "context"
    (context / "logs").mkdir(parents=True)
    files = {
        "greet.sh": "#!/bin/sh\necho hello",
        ".dockerignore": "logs\r\n*.key",
        "logs/a": "",
        "secret.key": "",
    }
    for name, text in files.items():
        (context / name).write_text(text)
    (context / "link").symlink_to("/etc/shadow")
    layer(context / "packed.tar", {"inner": b"unpacked\n"})
    file = tmp_path / "Containerfile"
    file.write_bytes(CONTAINERFILE.replace("HOST", str(tmp_path)).replace("\n", "\r\n").encode("utf-8-sig"))
    options = ("-f", file, "--context", context, "--build-arg", "WORD=given")
    start = ("--start", "exec httpd -f -p 8000", "--ready", "wget -Y off -qO- http://127.0.0.1:8000/who")
    assert "step 7 of 7: RUN" in build(daemon, *options)
    (context / "greet.sh").touch()
    assert "step" not in build(daemon, *options, *start)
    assert not (tmp_path / "escaped").exists()
    with daemon.start().client() as client, client.create() as box:
        assert output_of(box, "greet; cat built/word who /opt/inner") == "hello\ngiven\n1000\nb c\nunpacked\n"
        listed = {entry.name: (entry.owner, entry.link_target) for entry in box.list_files()}
        assert not listed.keys() & {"logs", "secret.key"}
        assert (listed["greet.sh"], listed["link"][1]) == (("app", None), "/etc/shadow")
        assert output_of(box, "wget -Y off -qO- http://127.0.0.1:8000/who") == "1000\nb c\n"


MOUNTS = """\
FROM template://small AS parent
ARG VERSION=v1.2
RUN mkdir -p /app/old && echo kept >/app/old/file && chown 7:8 /app/old/file && echo built >/tool
FROM parent
WORKDIR /app
VOLUME /data
COPY --chmod=+x notes /bin/notes
RUN --mount=target=. --mount=type=cache,target=/c --mount=from=parent,src=/tool,dst=/new/er/tool \\
    --mount=type=tmpfs,target=/data << END
ls >/seen
cat /new/er/tool >>/seen
echo ${VERSION#v} >>/seen
touch /data/lost lost
END
"""


def test_the_mounts_of_a_command_hide_what_they_cover_and_leave_nothing(with_busybox, tmp_path):
    (tmp_path / "notes").write_text("#!/bin/sh\necho noted")
    (tmp_path / "Dockerfile").write_text(MOUNTS)
    (tmp_path / "Dockerfile.dockerignore").write_text("*\n!notes")
    assert "step 4 of 4: RUN" in build(with_busybox, "-f", tmp_path / "Dockerfile")
    with with_busybox.start().client() as client, client.create() as box:
        assert output_of(box, "cat /seen; notes") == "notes\nbuilt\n1.2\nnoted\n"
        assert output_of(box, "ls; ls /data; stat -c %u:%g old/file; cat old/file") == "old\n7:8\nkept\n"
        assert not {"new", ".vmpool-covered"} & {entry.name for entry in box.list_files("/")}


def test_a_command_can_go_without_the_network_and_the_next_has_it_again(make_daemon, tmp_path):
    copy_image(make_image(tmp_path, [busybox()]), f"docker-archive:{tmp_path}/small.tar:small")
    fetch = "http_proxy=$HTTP_PROXY timeout 20 wget -qO- http://index.test/simple/tinydemo/"
    (tmp_path / "Containerfile").write_text(
        f"FROM template://small\nRUN --network=none ! {fetch}\nRUN {fetch}"
    )
    world = World(tmp_path)
    try:
        daemon = make_daemon(OWN, world.host, network=world.settings()["network"])
        build(daemon, "--archive", tmp_path / "small.tar", name="small")
        assert "step 2 of 2" in build(daemon, "-f", tmp_path / "Containerfile", "--allow=index.test")
    finally:
        world.close()


@pytest.mark.parametrize(("options", "kinds"), [((), 2), (("--start-once",), 1)])
def test_a_start_command_draws_its_keys_in_each_clone_unless_it_is_to_start_once(
    with_busybox, options, kinds
):
    start = ("--start", "head -c 16 /dev/urandom >/tmp/key; exec sleep 9999", "--ready", "test -s /tmp/key")
    build(with_busybox, "--base=small", *start, *options)
    with with_busybox.start().client() as client:
        assert len({client.create().read_file("/tmp/key") for _ in range(2)}) == kinds


def test_a_failed_build_says_where_and_changes_nothing(with_busybox, tmp_path):
    daemon, file = with_busybox, tmp_path / "Containerfile"
    (tmp_path / "link").symlink_to("/etc/passwd")
    for line, message in {
        r"RUN echo -e 'no \e[31mluck'; exit 3": "exit code 3.\n  no \\x1b[31mluck",
        "RUN wget -Y off http://localhost:3141/": "need host.internal:3141 and 127.0.0.1:3141",
        f"RUN printf {'x' * 300}; sleep 0.1; echo end; false": f"{'x' * 300}end",
        "COPY link /": "leads out of the build's context",
        "COPY ../../../etc/passwd /": "nothing matches",
    }.items():
        file.write_text(f"FROM template://small\n\n{line}\n")
        said = build(daemon, "-f", file, succeeds=False)
        assert (f"{file}, line 3" in said, message in said) == (True, True), said
    assert "said this" in build(
        daemon, "--base=small", "--start=echo said this; exit 1", "--ready=exit 1", succeeds=False
    )
    assert "not an image archive" in build(daemon, "--archive", file, succeeds=False)
    assert "own" not in daemon.cli("template", "list").stdout
    assert "There is no template `own`" in daemon.cli("serve").stderr


@pytest.mark.parametrize("links", [["out"], ["tmp", "etc", ".vmpool", "proc"]])
def test_a_hostile_layer_writes_nothing_on_the_host(make_daemon, tmp_path, links):
    (canary := tmp_path / "canary").mkdir()
    through = {"out/through": b"", f"{'../' * 12}{canary}/dots": b""} if "out" in links else {}
    make_image(tmp_path, [{**busybox(), **dict.fromkeys(links, str(canary)), **through}])
    done = make_daemon(OWN).cli(
        "template", "build", "own", f"--memory-mib={MEMORY_MIB}", "--archive", tmp_path / "layout"
    )
    assert "trying it" in done.stderr
    assert list(canary.iterdir()) == []


def test_a_rebuilt_template_rolls_through_its_pool_with_no_failed_claim(with_busybox, tmp_path):
    daemon, file, done = with_busybox, tmp_path / "Containerfile", threading.Event()

    def build_version(number):
        file.write_text(f"FROM template://small\nRUN echo {number} >/version")
        return build(daemon, "-f", file)

    def claim_until_done():
        seen = []
        while not done.is_set():
            with client.create() as box:
                seen.append(box.read_file("/version"))
        return seen

    build_version(1)
    with daemon.start().client() as client, ThreadPoolExecutor() as threads:
        running, paused = client.create(), client.create()
        paused.pause()
        claims = threads.submit(claim_until_done)
        try:
            assert "now in the pools default" in build_version(2)
            after = [client.run_code("cat /version", "bash").stdout for _ in range(3)]
        finally:
            done.set()
        assert (after, claims.result()[0], sorted(claims.result())) == (["2\n"] * 3, b"1\n", claims.result())
        assert daemon.cli("template", "prune").returncode == 0
        running.pause()
        assert daemon.cli("template", "prune").stdout != "Freed 0 bytes.\n"
        assert running.read_file("/version") == paused.read_file("/version") == b"1\n"
        assert "uses that template" in daemon.cli("template", "remove", "own").stderr
        assert daemon.cli("template", "remove", "small").returncode == 0


def test_a_template_moves_to_another_host_and_a_damaged_copy_is_refused(with_busybox, make_daemon, tmp_path):
    bundle, other = tmp_path / "bundle.tar", make_daemon({"default": {"template": "small"}})
    assert with_busybox.cli("template", "export", "small", "-o", bundle).returncode == 0
    shutil.rmtree(with_busybox.home / "templates")
    whole = bundle.read_bytes()
    for damaged in (whole[:100_000], whole[:100_000] + b"damage" + whole[100_006:]):
        bundle.write_bytes(damaged)
        assert f"{bundle} is damaged" in other.cli("template", "import", bundle).stderr
    assert "small" not in other.cli("template", "list").stdout
    bundle.write_bytes(whole)
    assert other.cli("template", "import", bundle).returncode == 0
    with other.start().client() as client:
        assert client.run_code("echo moved", "bash").stdout == "moved\n"


@pytest.mark.firecracker
def test_a_kernel_moves_to_another_hosts_cache(daemon, tmp_path):
    assert daemon.cli("template", "export", "--kernel", "-o", tmp_path / "bundle").returncode == 0
    env = daemon.env | {"VMPOOL_CACHE": str(tmp_path / "cache"), "VMPOOL_HOME": str(tmp_path / "home")}
    assert daemon.cli("template", "import", tmp_path / "bundle", env=env).returncode == 0
    built = guest_kernel(docker=True).path
    assert (tmp_path / "cache" / built.name / KERNEL).read_bytes() == (built / KERNEL).read_bytes()


@pytest.mark.gvisor
@pytest.mark.timeout(600)  # It packs the whole of the default image again.
def test_packages_from_apt_pip_and_npm_go_on_a_built_in_template(make_daemon, tmp_path):
    (control := tmp_path / "deb/DEBIAN").mkdir(parents=True)
    fields = "Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: tests\nDescription: tiny\n"
    (control / "control").write_text(fields)
    (control.parent / "from-apt").write_text("apt\n")
    run("dpkg-deb", "--build", control.parent, deb := tmp_path / "tiny.deb")
    digest = run("sha256sum", deb).decode()[:64]
    (tmp_path / "Packages").write_text(
        f"{fields}Filename: tiny.deb\nSize: {deb.stat().st_size}\nSHA256: {digest}\n"
    )
    package = {"package/package.json": json.dumps({"name": "tiny", "version": "1.0.0"}).encode()}
    layer(tmp_path / "tiny.tar", package | {"package/index.js": b"module.exports = 'npm'"})
    sources = "RUN echo 'deb [trusted=yes] http://index.test/files/ ./' >/etc/apt/sources.list"
    (tmp_path / "Containerfile").write_text(f"FROM template://python\nUSER root\n{sources}\nUSER user")
    world = World(tmp_path)
    try:
        daemon = make_daemon(OWN, world.host, network=world.settings()["network"])
        index = (
            "--build-arg=PIP_INDEX_URL=http://index.test/simple",
            "--build-arg=PIP_TRUSTED_HOST=index.test",
        )
        packages = ("--apt=tiny", "--pip=tinydemo", "--npm=http://index.test/files/tiny.tar")
        build(
            daemon, "-f", tmp_path / "Containerfile", *packages, *index, "--allow=index.test", timeout_s=590
        )
        with daemon.start().client() as client, client.create() as box:
            assert (
                output_of(box, "cat /from-apt; whoami; pwd; touch ~/mine; echo $PIP_INDEX_URL")
                == "apt\nuser\n/home/user\n\n"
            )
            assert value_of(box, "import pandas, tinydemo; tinydemo.answer") == "42"
            assert value_of(box, "require('tiny')", "javascript") == "'npm'"
    finally:
        world.close()


def test_docker_builds_and_runs_a_container_and_the_host_side_gains_nothing(daemon, box, make_daemon):
    def confinement(record):
        """Of each process of the runtime's. Those that gVisor clones for guest programs count once."""
        found = set()
        for pid in Path(record["cgroups"][0], "cgroup.procs").read_text().split():
            with suppress(FileNotFoundError, ProcessLookupError):
                lines = Path(f"/proc/{pid}/status").read_text().splitlines()
                found.add(tuple(line for line in lines if line.startswith(("Cap", "NoNewPrivs", "Seccomp:"))))
        return found

    docker = make_daemon(
        {"default": {"template": "docker", "memory_mib": 512, "max_processes": 256, "min_ready": 0}}
    )
    with docker.start().client() as client, client.create() as inside:
        inside.write_file("image/busybox", (CONTAINER_TOOLS.require() / "busybox").read_bytes(), mode=0o755)
        steps = 'FROM scratch\nCOPY busybox /bin/\nRUN ["/bin/busybox", "sh", "-c", "echo built >/file"]'
        inside.write_file("image/Dockerfile", steps)
        output_of(inside, "docker build --tag own image")
        script = "busybox cat /file; echo $$; test ! -e /home/user"
        assert output_of(inside, f"docker run --rm --pull=never own busybox sh -c '{script}'") == "built\n1\n"
        assert confinement(docker.record_of(inside)) == confinement(daemon.record_of(box)) != set()
    assert box.run_command("unshare --mount true", user="root").exit_code != 0


def test_a_layer_whose_files_would_fill_the_disk_is_refused_before_it_is_unpacked(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(8 << 40)
    run("tar", "--sparse", "-cf", tmp_path / "layer", "-C", tmp_path, "sparse")
    with pytest.raises(HostError, match="no room to unpack"):
        oci.from_layers([tmp_path / "layer"], tmp_path / "image", tmp_path, None)
