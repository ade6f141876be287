"""Calls as models and their clients really make them, and results that a model can use."""

import asyncio
import re

import pytest

from tests.support.daemon import wait_until
from tests.support.mcp import ask, found, over_http, over_stdio, refusal, texts
from vmpool.deadlines import SCALE


async def test_whatever_means_not_given_is_that_and_spelling_is_forgiven(daemon, box, owner):
    with daemon.client(owner) as tenant:
        token = tenant.create_token(sandbox=box.id)
    async with over_http(daemon, token) as mcp:
        for nothing in (None, "", "null", "None"):
            unset = dict.fromkeys(("language", "background", "timeout_s", "sandbox_id", "context"), nothing)
            assert await ask(mcp, "run_code", code="6 * 7", **unset) == ["42"]
            await ask(mcp, "write_file", path="null", content="", encoding=nothing)
            assert "0 bytes" in (await ask(mcp, "read_file", path="null", offset=nothing, lines=nothing))[0]
        assert "null  0 bytes" in (await ask(mcp, "list_files", path=None))[0]
        for language, code in [
            ("js", "[7].length"),
            ("Python", "len([7])"),
            ("Node.js", "+true"),
            ("TS", "1 as number"),
        ]:
            assert await ask(mcp, "run_code", code=code, language=language, timeout_s=0) == ["1"]
        await ask(mcp, "write_file", path="a", content="eA==", encoding="Base64")
        await ask(mcp, "write_file", path="b", content="y", encoding="UTF8")
        assert box.run_command("cat a b").stdout == "xy"
        assert "Bad language" in await refusal(mcp, "run_code", code="1", language="cobol")
        assert "Bad code" in await refusal(mcp, "run_code", code=None)


@pytest.mark.parametrize(
    ("code", "seen"),
    [
        (
            "for n in range(2001):\n"
            "    if n == 1000: print('\\r\\x1b[2K\\x1b[33mwarning: slow\\x1b[0m')\n"
            "    print(f'\\r\\x1b[2K[{\"#\" * 30}] {n}/2000', end='', flush=True)",
            f"warning: slow\n[{'#' * 30}] 2000/2000",
        ),
        (
            "print('a 0\\nb 0')\n"
            "for n in range(3000): print(f'\\x1b[2A\\x1b[Ka {n}\\n\\x1b[Kb {n}')\n"
            "print('\\x1b]0;title\\x07done')",
            "a 2999\nb 2999\ndone\n",
        ),
    ],
)
async def test_a_result_has_what_a_terminal_would_show(daemon, box, owner, code, seen):
    async with over_http(daemon, owner) as mcp:
        assert await ask(mcp, "run_code", code=code, sandbox_id=box.id) == [seen]
    assert "\x1b" in box.run_code(code).stdout


@pytest.mark.slow
async def test_a_client_that_reconnects_is_told_that_its_sandbox_is_new_and_can_keep_one(daemon, client):
    async with over_stdio(daemon) as mcp:
        await ask(mcp, "write_file", path="a", content="lost")
    for tool, arguments in [("run_command", {"command": "cat a"}), ("read_file", {"path": "a"})]:
        async with over_stdio(daemon) as mcp:
            assert re.search("new sandbox.*create_sandbox", texts(await mcp.call_tool(tool, arguments))[-1])
            assert "new sandbox" not in texts(await mcp.call_tool(tool, arguments))[-1]
    with client.create() as box:
        for step in ("kept = 41", "kept += 1"):
            async with over_stdio(daemon, options=["--sandbox", box.id]) as mcp:
                assert texts(await mcp.call_tool("run_code", {"code": step})) == ["(no output)"]
        assert box.run_code("kept").value == "42"
    assert "killed" in daemon.cli("mcp", "--sandbox", box.id).stderr


@pytest.mark.slow
async def test_work_that_outlasts_the_wait_and_the_default_time_out_goes_on_as_a_job(make_daemon):
    daemon = make_daemon(limits={"timeout_s": SCALE}).start()
    in_c = f"print('begun'); import ctypes; ctypes.CDLL(None).sleep({int(5 * SCALE)})"
    async with over_stdio(daemon, options=["--wait", 2 * SCALE]) as mcp:

        async def finish(blocks):
            while (
                "has ended"
                not in (more := await ask(mcp, "job", job_id=found("job_id", blocks), wait_s=60))[-1]
            ):
                pass
            return more

        await ask(mcp, "run_code", code="kept = 41")
        slow = await ask(mcp, "run_code", code=in_c)
        assert slow[0] == "begun\n"
        assert re.search('still running.*wait_s.*action="stop"', slow[1])
        queued = await ask(mcp, "run_code", code="kept")
        assert "waits for an earlier cell" in queued[1]
        assert [(await finish(queued))[0], (await finish(slow))[0]] == ["41", "0"]
        command = await ask(mcp, "run_command", command=f"sleep {3 * SCALE}; echo built; exit 3")
        assert await finish(command) == ["built\n", "[Exit code 3. The job has ended.]"]
        endless = await ask(mcp, "run_code", code="while True: pass")
        assert (
            "variables are kept" in (await ask(mcp, "job", job_id=found("job_id", endless), action="stop"))[0]
        )
        assert len((await ask(mcp, "job"))[0].splitlines()) == 4


@pytest.mark.slow
async def test_a_client_that_gave_up_once_hears_of_it_and_then_gets_jobs_in_time(daemon, box, owner):
    slow = {"code": f"import time; time.sleep({7 * SCALE}); y = 1; y", "sandbox_id": box.id}
    async with over_http(daemon, owner) as mcp:
        with pytest.raises(Exception, match="timed out"):
            await mcp.call_tool("run_code", slow, read_timeout_seconds=5 * SCALE)
        error, note = await ask(mcp, "run_code", code="y", sandbox_id=box.id)
        assert "NameError" in error
        assert "cancelled an earlier run_code after 5" in note
        again = texts(await mcp.call_tool("run_code", slow, read_timeout_seconds=5 * SCALE))
        assert (await ask(mcp, "job", job_id=found("job_id", again), wait_s=60))[0] == "1"


@pytest.mark.slow
@pytest.mark.parametrize("lists_tools_first", [True, False])
async def test_a_slow_one_shot_is_kept_for_a_model_and_awaited_for_a_script(daemon, owner, lists_tools_first):
    async with over_http(daemon, owner) as mcp:
        if lists_tools_first:
            await mcp.list_tools()
        blocks = await ask(mcp, "run_command", command=f"sleep {5 * SCALE}; echo late")
        if lists_tools_first:
            sandbox_id = found("sandbox_id", blocks)
            blocks = await ask(mcp, "job", job_id=found("job_id", blocks), wait_s=60)
            await ask(mcp, "kill_sandbox", sandbox_id=sandbox_id)
        assert blocks[0] == "late\n"


async def test_a_token_for_a_sandbox_or_a_label_needs_no_id(daemon, box, owner):
    box.write_file("up.csv", "a,b")
    with daemon.client(owner) as tenant:
        async with over_http(daemon, tenant.create_token(sandbox=box.id)) as mcp:
            assert (await ask(mcp, "run_command", command="cat up.csv"))[0] == "a,b"
            tools = {tool.name: tool.description for tool in (await mcp.list_tools()).tools}
            assert tools.keys().isdisjoint({"create_sandbox", "fork_sandbox", "list_sandboxes"})
            assert "create_sandbox" not in " ".join(tools.values())
        for chat in ("1", "2", "1"):
            async with over_http(daemon, tenant.create_token(labels={"chat": chat})) as mcp:
                await asyncio.gather(
                    *(ask(mcp, "run_command", command=f"echo {chat} >>log") for _ in range(2))
                )
                last = await ask(mcp, "read_file", path="log")
        assert last == ["1\n" * 4]
    with daemon.client() as admin:
        made = [sandbox for sandbox in admin.list() if sandbox.labels]
        assert sorted(sandbox.labels["chat"] for sandbox in made) == ["1", "2"]
        for sandbox in made:
            sandbox.kill()


async def test_looking_in_vain_is_no_error(daemon, box, owner):
    async with over_http(daemon, owner) as mcp:
        for tool, more in [("read_file", {}), ("list_files", {}), ("edit_file", {"old": "a", "new": "b"})]:
            (said,) = await ask(mcp, tool, path="absent", sandbox_id=box.id, **more)
            assert said == "[absent: No such file or directory.]"
        assert "no job 7" in (await ask(mcp, "job", job_id=f"{box.id}.7"))[0]
        assert "Permission denied" in await refusal(
            mcp, "write_file", path="/etc/a", content="", sandbox_id=box.id
        )


async def test_a_job_gives_waiting_output_at_once_takes_input_and_is_listed(daemon, box, owner):
    script = 'echo ready; while read -r line; do echo "got $line"; done; echo bye'
    async with over_http(daemon, owner) as mcp:
        job_id = found(
            "job_id", await ask(mcp, "run_command", command=script, background=True, sandbox_id=box.id)
        )
        wait_until(lambda: box.jobs()[0].read().stdout)

        async def look(**more):
            # Sooner than a look that finds nothing returns.
            return texts(
                await mcp.call_tool("job", {"job_id": job_id, **more}, read_timeout_seconds=8 * SCALE)
            )[0]

        assert await look(offset=0) == "ready\n"
        assert await look(input="one") == "got one\n"
        assert await look(input="two\n") == "got two\n"
        assert await look(wait_s=0) == "(no output)"
        assert await ask(mcp, "job", sandbox_id=box.id) == [f"job_id={job_id} running: {script}"]
        assert await look(action="end_input") == "bye\n"


@pytest.mark.slow
async def test_progress_carries_the_last_line(daemon, box, owner):
    async def let_it_end(_progress, _total, message):
        if message == "epoch 2":
            box.write_file("go", "")

    command = r"printf 'start\nepoch 1\r\e[1mepoch 2\e[0m'; until [ -e go ]; do sleep 0.1; done"
    async with over_http(daemon, owner) as mcp:
        done = await mcp.call_tool(
            "run_command", {"command": command, "sandbox_id": box.id}, progress_callback=let_it_end
        )
        assert texts(done) == ["start\nepoch 2", "[Exit code 0.]"]


async def test_a_context_is_an_interpreter_or_a_shell_of_its_own(daemon, box, owner):
    async with over_http(daemon, owner) as mcp:

        async def run(tool, **arguments):
            return (await ask(mcp, tool, sandbox_id=box.id, **arguments))[0]

        await run("run_code", code="x = 1", context="a")
        assert (
            await run("run_code", code="x", context="a"),
            "NameError" in await run("run_code", code="x"),
        ) == ("1", True)
        await run("run_command", command="export N=7; mkdir 'a b'", context="sh")
        await run("run_command", command="true", cwd="a b", context="sh")
        assert await run("run_command", command="echo $N $PWD", context="sh") == "7 /home/user/a b\n"
        assert "code 3" in await run("run_command", command="(exit 3)", context="sh")


@pytest.mark.slow
async def test_each_caption_stands_before_its_table_or_picture(daemon, box, owner):
    async with over_http(daemon, owner) as mcp:
        code = "print('Before'); display('a'); print('After'); display('b')"
        assert await ask(mcp, "run_code", code=code, sandbox_id=box.id) == [
            "[stdout]\nBefore\n[display]\n'a'\n[stdout]\nAfter\n[display]\n'b'"
        ]
        code = (
            "from PIL import Image\nfor c in ('red', 'blue'): print(c); display(Image.new('RGB', (9, 9), c))"
        )
        shown = await mcp.call_tool("run_code", {"code": code, "sandbox_id": box.id})
        assert [getattr(block, "text", block.type) for block in shown.content] == [
            "red\n",
            "image",
            "blue\n",
            "image",
        ]


async def test_displays_that_were_cut_can_be_read_afterwards(daemon, box, owner):
    async with over_http(daemon, owner) as mcp:
        shown, note = await ask(
            mcp, "run_code", code="for n in range(99): display(f'{n} ' * 99)", sandbox_id=box.id
        )
    assert (len(shown) < 10_000, "98 98" in shown, "50 50" in shown) == (True, True, False)
    whole = box.read_file(re.search(r"file (\S+\.txt)", note)[1]).decode()
    assert whole.splitlines() == [repr(f"{n} " * 99) for n in range(99)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("figure", "said", "pictures"),
    [
        ("px.bar(x=['a', 'b'], y=[3, 5], title='Sales').show()", "titled 'Sales'.*bar .*y: 3, 5", 1),
        ("px.line(px.data.iris(), y='sepal_width', color='species')", "scatter setosa.*50 values", 1),
        ("px.scatter_3d(x=[1], y=[2], z=[3]).show(renderer='browser')", "scatter3d .*z: 3", 0),
    ],
)
async def test_a_model_is_told_what_plotly_drew(daemon, box, owner, figure, said, pictures):
    async with over_http(daemon, owner) as mcp:
        shown = await mcp.call_tool(
            "run_code", {"code": f"import plotly.express as px; {figure}", "sandbox_id": box.id}
        )
    assert re.search(said, " ".join(texts(shown)), re.DOTALL), texts(shown)
    assert [block.type for block in shown.content].count("image") == pictures
