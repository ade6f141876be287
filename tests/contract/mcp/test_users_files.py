"""A user's folder goes in, and only what is exported comes out."""

import asyncio
import os
import re
import time
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest

from tests.support.mcp import ask, over_http, over_stdio, refusal, texts
from tests.support.repository import fill, git, repository, state_of

pytestmark = pytest.mark.slow

LIST = "find . -path ./.git -prune -o ! -type d -print | sort"


async def shell(mcp, command, **more):
    output, status = await ask(mcp, "run_command", command=command, **more)
    assert status == "[Exit code 0.]", output
    return output


async def test_a_workspace_has_what_git_sees_and_no_credential(daemon, tmp_path):
    project = repository(
        tmp_path / "my project",
        {
            ".gitignore": ".env\n*.log\nbuild/\n",
            "src/.gitignore": "!keep.log\n",
            "src/keep.log": "",
            "gone": "",
            "docs/a": "",
        },
    )
    outside = fill(tmp_path / "outside", {"a": "secret"})
    fill(
        project,
        {".env": "secret", "build/x": "secret", "forced.log": "", "new é.sh": "echo ran", "mine": "secret"},
    )
    fill(project, {".git/info/exclude": "mine\n", ".git/hooks/note": "secret"})
    repository(project / "vendor", {".gitignore": "key\n", "lib.c": "", "key": "secret"})
    git(project, "add", "--force", "forced.log")
    git(project, "remote", "add", "origin", "https://me:secret@example.com/shop")
    git(project, "config", "core.fsmonitor", f"touch {tmp_path}/ran")
    (project / "new é.sh").chmod(0o755)
    (project / "gone").unlink()
    (project / "docs/a").unlink()
    (project / "docs").rmdir()
    (project / "docs").symlink_to(outside)
    before = state_of(project)
    async with over_stdio(daemon, options=["--workspace", project]) as mcp:
        first = texts(
            await mcp.call_tool("run_code", {"code": "import os; os.getcwd(), os.path.dirname(__file__)"})
        )
        assert first[0] == "('/workspace', '/workspace')"
        assert "copy of the user's folder" in first[-1]
        assert (await shell(mcp, LIST)).splitlines() == [
            *("./.gitignore", "./docs", "./forced.log", "./new é.sh", "./src/.gitignore", "./src/keep.log"),
            *("./vendor/.gitignore", "./vendor/lib.c"),
        ]
        assert await shell(mcp, "! grep -r secret . && './new é.sh' && git log --format=%s") == "ran\nBegin\n"
        assert await ask(mcp, "run_code", code="process.cwd()", language="js") == ["'/workspace'"]
        await shell(mcp, "rm -rf ./* .git")
    assert state_of(project) == before
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("where", ["no repository", "part of one", "ignored by one"])
async def test_a_workspace_need_not_be_the_top_of_a_repository(daemon, tmp_path, where):
    if where != "no repository":
        repository(tmp_path, {".gitignore": "folder\n" if where == "ignored by one" else "", "other": ""})
    folder = fill(tmp_path / "folder", {".gitignore": "\ufeff*.key\r\n", "a.key": "", "sub/b.csv": ""})
    async with over_stdio(daemon, options=["--workspace", folder]) as mcp:
        assert (await ask(mcp, "run_command", command=LIST))[0] == "./.gitignore\n./sub/b.csv\n"


async def test_a_workspace_that_is_too_large_or_absent_is_refused(daemon, client, tmp_path):
    assert "is not a directory" in daemon.cli("mcp", "--workspace", tmp_path / "absent").stderr
    (tmp_path / "video").touch()
    os.truncate(tmp_path / "video", 1 << 30)
    async with over_stdio(daemon, options=["--workspace", tmp_path]) as mcp:
        assert "has 1 GiB that Git does not ignore" in await refusal(mcp, "list_files")
        assert client.list() == []
        (tmp_path / ".gitignore").write_text("video")
        assert ".gitignore" in (await ask(mcp, "list_files"))[0]


async def test_an_export_stays_in_its_directory_and_overwrites_only_its_own_copy(daemon, tmp_path):
    out = fill(tmp_path / "out", {"report.txt": "the user's"})
    (out / "link.txt").symlink_to(fill(tmp_path, {"target": "untouched"}) / "target")
    (out / "dangling").symlink_to(tmp_path / "made")

    async def export(path, content):
        await ask(mcp, "write_file", path=path, content=content)
        (said,) = await ask(mcp, "export_file", path=path)
        name = said.rpartition(f"{out}/")[2]
        assert (out / name).read_text() == content
        return name

    async with over_stdio(daemon, options=["--output", out]) as mcp:
        assert await export("report.txt", "first") == await export("./report.txt", "second") == "report-2.txt"
        assert await export("other/report.txt", "another") == "report-3.txt"
        (out / "report-2.txt").write_text("edited by the user")
        assert await export("report.txt", "third") == "report-4.txt"
        odd = [
            "link.txt",
            "dangling",
            "../../tmp/up",
            "..\\..\\w",
            ".envrc",
            "-rf",
            "a\x1b[2J\nb",
            "NUL.txt",
            "é" * 120,
        ]
        assert [await export(path, "x") for path in odd] == [
            *(
                "link-2.txt",
                "dangling-2",
                "up",
                "_.._.._w",
                "_.envrc",
                "_-rf",
                "a_[2J_b",
                "_NUL.txt",
                "é" * 75,
            )
        ]
        await shell(mcp, f"ln -s {tmp_path}/target host; mkfifo pipe; chmod +x ./-rf")
        made = state_of(out)
        for path, why in [
            ("host", "No such file"),
            ("other", "is a directory"),
            ("pipe", "Not a regular file"),
        ]:
            assert why in (await ask(mcp, "export_file", path=path))[0]
    assert state_of(out) == made
    assert [(out / name).read_text() for name in ("report.txt", "report-2.txt")] == [
        "the user's",
        "edited by the user",
    ]
    assert ({path.name for path in tmp_path.iterdir()}, (tmp_path / "target").read_text()) == (
        {"out", "target"},
        "untouched",
    )


async def test_without_an_output_directory_nothing_is_exported(daemon):
    async with over_stdio(daemon) as mcp:
        assert "--output DIR" in (await ask(mcp, "export_file", path="/etc/hostname"))[0]


async def test_over_http_an_export_is_a_link_to_that_file_which_expires(daemon, client, owner, box):
    box.write_file("a b&é.html", b"\xff<script>")
    with daemon.client(owner) as tenant:
        token = tenant.create_token(sandbox=box.id)
        async with over_http(daemon, token) as mcp, httpx2.AsyncClient(trust_env=False) as http:
            link = re.search(r"http\S+", (await ask(mcp, "export_file", path="a b&é.html"))[0])[0]
            page = await http.get(link)
            assert (page.content, page.headers["content-security-policy"]) == (b"\xff<script>", "sandbox")
            (expiry,) = parse_qs(urlsplit(link).query)["signature_expiration"]
            assert 0 < int(expiry) - time.time() <= 600
            for changed in (
                link.replace("a+b", "c"),
                link.replace(expiry, "9" * 10),
                link.replace(expiry, "1"),
            ):
                assert (await http.get(changed)).status_code == 401
            assert (await http.post(link, content=b"new")).status_code == 401
    with daemon.client(owner) as tenant:
        tenant.revoke_token(token)
    assert httpx2.get(link, trust_env=False).status_code == 401


async def test_edits_keep_the_mode_say_why_they_fail_and_may_come_at_once(daemon, owner, box):
    box.write_file("run.sh", "".join(f"step {n}\r\n" for n in range(8)), mode=0o750)
    async with over_http(daemon, owner) as mcp:

        async def edit(old, new, **more):
            return (await ask(mcp, "edit_file", path="run.sh", old=old, new=new, sandbox_id=box.id, **more))[
                0
            ]

        assert "occurs 8 times, at lines 1, 2" in await edit("step", "stage")
        assert "not found" in await edit("step 9", "")
        await asyncio.gather(*(edit(f" {n}", f" {n}!") for n in range(8)))
        assert "8 times" in await edit("step ", "", all=True)
    assert box.read_file("run.sh") == b"".join(b"%d!\r\n" % n for n in range(8))
    assert box.stat("run.sh").mode == 0o750


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_a_file_is_read_by_lines(daemon, owner, box, encoding):
    box.write_file("log", "".join(f"line {n} 上\n" for n in range(1, 100_001)).encode(encoding))
    async with over_http(daemon, owner) as mcp:

        async def read(**where):
            return await ask(mcp, "read_file", path="log", sandbox_id=box.id, **where)

        assert await read(lines=1) == ["line 1 上\n", "[Lines 1 to 1. Read on with line=2.]"]
        assert (await read(line=90_000, lines=2))[0] == "line 90000 上\nline 90001 上\n"
        assert await read(line=100_000) == ["line 100000 上\n"]
        assert "Nothing at line 100001" in (await read(line=100_001))[0]
        page, note = await read(line=5)
        assert note.endswith(f"line={5 + len(page.splitlines())}.]")
        assert page.endswith("上\n")
