"""`Template.build` of E2B's SDK."""

import e2b
import pytest

from tests.support.e2b import http_to, settings_of
from tests.support.images import build

pytestmark = [pytest.mark.slow, pytest.mark.gvisor]

# The stand-in for an image that E2B could use: it has a way to add users, and a bash that takes -l.
BASE = """FROM template://small
COPY <<END /etc/passwd
root:x:0:0::/root:/bin/sh
END
COPY --chmod=755 <<"END" /bin/useradd
#!/bin/sh
echo "$4:x:1000:1000::/home/$4:$3" >>/etc/passwd && mkdir -p "/home/$4" && busybox chown 1000 "/home/$4"
END
COPY --chmod=755 <<"END" /bin/bash
#!/bin/sh
[ "$1" = -l ] && shift
exec sh "$@"
END
"""


@pytest.fixture
def own(make_daemon, add_small_template, monkeypatch):
    pools = {"default": {"template": "small", "min_ready": 0, "max_memory_mib": 1024}}
    daemon = make_daemon(pools, server={"listen": "127.0.0.1:0"})
    add_small_template(daemon.home)
    daemon.key = daemon.start().token("--tenant", "lab", "--allow-build")
    for name, value in settings_of(daemon, daemon.key).items():
        monkeypatch.setenv(name, value)
    return daemon


def test_a_template_is_built_with_its_files_users_and_start_command(own, tmp_path):
    for name in ("src/a/one.txt", "src/a/skipped.log", "$odd name.sh"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"echo {len(name)}\n")
    (tmp_path / "Containerfile").write_text(BASE)
    build(own, "-f", tmp_path / "Containerfile", name="small")
    value = 'two\nlines, "quoted", \\ and $(id)'
    template = (
        e2b.Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"VALUE": value, "PATH": "/opt:$PATH"})
        .copy("src/**/*.txt", "app")
        .copy("$odd name.sh", "/opt/tool", user="root", mode=0o755)
        .run_cmd(["id -un >who", "sudo id -un >>who", "echo printed"])
        .run_cmd('[ "$VALUE" ]')
        .run_cmd("pwd >/as-root", user="root")
        .set_workdir("/srv/app")
        .set_start_cmd("echo started >state; sleep 600", "test -s state")
    )
    lines = []
    built = e2b.Template.build(
        template, "task", memory_mb=768, on_build_logs=lambda log: lines.append(log.message)
    )
    assert ("printed" in lines, e2b.Template.exists("task")) == (True, True)
    box = e2b.Sandbox.create(built.template_id)
    said = box.commands.run('cat state ~/who /as-root; tool; ls ~/app/a; stat -c %U ~/app/a/*; echo "$VALUE"')
    assert said.stdout == f"started\nuser\nroot\n/root\n12\none.txt\nuser\n{value}\n"
    assert box.get_info().memory_mb == 768
    with pytest.raises(e2b.BuildException, match=r"(?s)Step 1.*exit code 3.*user\s+/srv/app"):
        e2b.Template.build(e2b.Template().from_template("task").run_cmd("id -un; pwd; exit 3"), "task")
    assert e2b.Sandbox.create("task").files.read("/as-root") == "/root\n"
    assert [record["outcome"] for record in own.audit("build", name="task")] == ["ok", "BadRequest"]
    stranger = settings_of(own, own.token("--tenant", "other", "--allow-build"))["E2B_API_KEY"]
    assert not e2b.Template.exists("task", api_key=stranger)
    with pytest.raises(e2b.BuildException, match="404"):
        e2b.Template.get_build_status(built, api_key=stranger)
    with http_to(own, X_API_Key=own.key) as http:
        assert (http.delete("/templates/task").status_code, e2b.Template.exists("task")) == (204, False)


def test_what_cannot_be_built_is_refused_by_name(own):
    template = e2b.Template().from_base_image()
    for name, options, problem in (
        ("task", {"memory_mb": 2048}, "max_memory_mib"),
        ("task:v1", {}, "tags"),
        ("base", {}, "name of a pool"),
        ("task", {"api_key": settings_of(own, own.token())["E2B_API_KEY"]}, "--allow-build"),
    ):
        with pytest.raises(Exception, match=problem):
            e2b.Template.build(template, name, **options)


def test_an_upload_link_serves_one_build_and_opens_nothing_else(own):
    with http_to(own, X_API_Key=own.key) as http, http_to(own) as anybody:
        first, second = (http.post("/v3/templates", json={"name": name}).json() for name in "ab")
        url = http.get(f"/templates/{first['templateID']}/files/abc").json()["url"]
        assert anybody.put(url, content=b"x").status_code == 204
        assert anybody.put(url.replace(first["buildID"], second["buildID"]), content=b"x").status_code == 403
        assert anybody.put(url[:-4], content=b"x").status_code == 401
        key = {"X-API-Key": url.rpartition("=")[2]}
        for path in ("/v2/sandboxes", "/v3/templates"):
            assert anybody.post(path, json={}, headers=key).status_code == 403
