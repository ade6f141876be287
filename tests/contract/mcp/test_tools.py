"""MCP calls from real clients, down to the sandbox."""

import asyncio
import base64
import json
import re
import subprocess

import jsonschema
import pytest

from tests.support.daemon import VMPOOL, wait_until
from tests.support.mcp import ask, found, over_http, over_stdio, refusal, texts
from vmpool.deadlines import SCALE

MODES = pytest.mark.parametrize("mode", ["auto", "legacy"])


async def test_a_stdio_client_has_a_sandbox_of_its_own_until_it_leaves(daemon, client, runtime):
    async with over_stdio(daemon) as mcp:
        assert await ask(mcp, "run_code", code="x = 6; print('set')") == ["set\n"]
        assert await ask(mcp, "run_code", code="x * 7") == ["42"]
        assert [box.runtime for box in client.list()] == [runtime]
    wait_until(lambda: not client.list())


@pytest.mark.slow
async def test_stdio_clients_never_share_and_are_told_when_their_sandbox_is_gone(daemon):
    async with over_stdio(daemon, "legacy") as first, over_stdio(daemon) as second:
        assert (first.protocol_version, second.protocol_version) == ("2025-11-25", "2026-07-28")
        await ask(first, "write_file", path="mine", content="x")
        own = found("sandbox_id", await ask(first, "list_sandboxes"))
        assert "No such file" in (await ask(second, "read_file", path="mine"))[0]
        await ask(first, "kill_sandbox", sandbox_id=own)
        assert "Your next call gets a new, empty one" in await refusal(first, "run_code", code="1")
        assert await ask(first, "run_code", code="1") == ["1"]


@pytest.mark.slow
@pytest.mark.parametrize("front", ["stdio", "http"])
async def test_a_model_is_never_an_admin(daemon, client, make_token, front):
    with daemon.client(make_token()) as stranger, stranger.create() as theirs, client.create() as box:
        async with (
            over_stdio(daemon) if front == "stdio" else over_http(daemon, make_token("--admin")) as mcp
        ):
            made = found("sandbox_id", await ask(mcp, "create_sandbox"))
            assert re.findall(r"sandbox_id=(\w+)", (await ask(mcp, "list_sandboxes"))[0]) == [made]
            assert "There is no sandbox" in await refusal(mcp, "kill_sandbox", sandbox_id=theirs.id)
            daemon.cli("quarantine", made)
            assert "quarantined" in await refusal(mcp, "kill_sandbox", sandbox_id=made)
            if front == "stdio":
                assert await ask(mcp, "run_code", code="6 * 7", sandbox_id=box.id) == ["42"]
    client.get(made).kill()


@MODES
@pytest.mark.slow
async def test_an_http_call_without_an_id_gets_a_sandbox_for_itself_alone(daemon, client, make_token, mode):
    async with over_http(daemon, make_token(), mode) as mcp:
        answer, note = await ask(mcp, "run_code", code="x = 42; x")
        assert answer == "42"
        assert "create_sandbox" in note
        assert "NameError" in (await ask(mcp, "run_code", code="x"))[0]
        assert client.list() == []
        assert "create_sandbox" in await refusal(mcp, "write_file", path="a", content="lost")
        assert "create_sandbox" in await refusal(mcp, "run_command", command="true", background=True)
        sandbox_id = found("sandbox_id", await ask(mcp, "create_sandbox"))
        await ask(mcp, "run_code", code="x = 42", sandbox_id=sandbox_id)
        assert await ask(mcp, "run_code", code="x", sandbox_id=sandbox_id) == ["42"]
        await ask(mcp, "kill_sandbox", sandbox_id=sandbox_id)
        assert "killed" in await refusal(mcp, "run_code", code="x", sandbox_id=sandbox_id)


async def test_long_text_keeps_its_ends_and_the_whole_can_be_paged(daemon, make_token):
    whole = "".join(f"{number} 語\n" for number in range(8000))
    async with over_http(daemon, make_token()) as mcp:
        output, note = await ask(mcp, "run_code", code="for n in range(8000): print(n, '語')")
        assert re.fullmatch(r"0 語\n[^\ufffd]+\[\.\.\. \d+ bytes cut \.\.\.\][^\ufffd]+7999 語\n", output)
        assert len(output) < 10_000
        file = {"sandbox_id": found("sandbox_id", [note]), "path": re.search(r"file (\S+stdout)", note)[1]}
        pages = [await ask(mcp, "read_file", **file)]
        while len(pages[-1]) > 1:
            pages.append(await ask(mcp, "read_file", **file, offset=int(found("offset", pages[-1][1:]))))
        assert "".join(page[0] for page in pages) == whole
        await ask(mcp, "kill_sandbox", sandbox_id=file["sandbox_id"])


async def test_results_say_what_happened_apart_from_what_the_guest_wrote(daemon, box, owner):
    async with over_http(daemon, owner) as mcp:

        async def run(tool, **arguments):
            return await ask(mcp, tool, sandbox_id=box.id, **arguments)

        assert await run("run_command", command=r"printf 'ok\377\000end'; exit 3") == [
            "ok\ufffd\0end",
            "[Exit code 3.]",
        ]
        assert await run("run_code", code="import sys; print('a'); print('b', file=sys.stderr); 1") == [
            "[stdout]\na\n[stderr]\nb\n[value]\n1"
        ]
        assert await run("run_code", code="None") == ["(no output)"]
        assert "timed out after 0.2 s" in (await run("run_code", code="while True: pass", timeout_s=0.2))[0]
        assert await run("run_code", code='["x"]') == ["['x']"]
        await run("run_command", command=r"touch $'\e[2J\xff'; mkdir d; ln -s gone stale")
        (listing,) = await run("list_files")
        assert {r"\x1b[2J\xff  0 bytes", "d/", "stale -> gone"} <= set(listing.splitlines())
        binary = bytes(range(256)) * 9
        await run("write_file", path="b", content=base64.b64encode(binary).decode(), encoding="base64")
        assert box.read_file("b") == binary
        assert "binary file" in (await run("read_file", path="b"))[0]
        assert "base64" in await refusal(
            mcp, "write_file", sandbox_id=box.id, path="b", content="?", encoding="base64"
        )
        box.write_file("latin", "caf\xe9 au lait".encode("latin-1"))
        assert "not UTF-8" in (await run("read_file", path="latin"))[1]
        await run("write_file", path="empty", content="")
        assert "0 bytes" in (await run("read_file", path="empty"))[0]


@pytest.mark.slow
async def test_images_are_image_blocks_within_a_budget(daemon, box, owner):
    noise = (
        "import os; from PIL import Image; "
        "noise = Image.frombytes('RGB', (1800, 900), os.urandom(3 * 1800 * 900))"
    )
    async with over_http(daemon, owner) as mcp:
        code = f"{noise}; noise.save('n.png'); display(noise, noise); noise"
        shown = await mcp.call_tool("run_code", {"code": code, "sandbox_id": box.id})
        read = await mcp.call_tool("read_file", {"path": "n.png", "sandbox_id": box.id})
    for result, count in ((shown, 3), (read, 1)):
        images = [block for block in result.content if block.type == "image"]
        assert len(images) == count, texts(result)
        assert all(
            base64.b64decode(image.data).startswith(b"\xff\xd8") and image.mime_type == "image/jpeg"
            for image in images
        )
        assert len(result.model_dump_json()) < 1_000_000


@MODES
@pytest.mark.slow
async def test_a_client_that_gives_up_stops_its_cell_and_a_job_outlasts_it(daemon, box, owner, mode):
    wait = (
        "import os, time; kept = 41; print('begun')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\nkept + 1"
    )
    async with over_http(daemon, owner, mode) as mcp:
        with pytest.raises(Exception, match="timed out"):
            await mcp.call_tool(
                "run_code",
                {"code": wait, "sandbox_id": box.id, "timeout_s": 3000},
                read_timeout_seconds=SCALE,
            )
        value, note = await ask(mcp, "run_code", code="kept", sandbox_id=box.id)
        assert (value, "cancelled an earlier run_code" in note) == ("41", True)
        job_id = found("job_id", await ask(mcp, "run_code", code=wait, sandbox_id=box.id, background=True))
        with pytest.raises(Exception, match="timed out"):
            await mcp.call_tool("job", {"job_id": job_id, "wait_s": 600}, read_timeout_seconds=SCALE)
        # Until the daemon hears of it, that call would take the job's output.
        cancelled = {"method": "job.read", "sandbox": box.id, "outcome": "cancelled"}
        await asyncio.to_thread(wait_until, lambda: daemon.audit("result", **cancelled))
        box.write_file("go", "")
        assert await ask(mcp, "job", job_id=job_id, wait_s=600) == [
            "[stdout]\nbegun\n[value]\n42",
            "[The job has ended.]",
        ]
        job_id = found(
            "job_id", await ask(mcp, "run_command", command="sleep 600", sandbox_id=box.id, background=True)
        )
        assert "was cancelled" in (await ask(mcp, "job", job_id=job_id, action="stop"))[-1]


@pytest.mark.slow
async def test_a_long_call_sends_progress(daemon, box, owner):
    async def let_it_end(*_):
        box.write_file("go", "")

    async with over_http(daemon, owner) as mcp:
        arguments = {"command": "until [ -e go ]; do sleep 0.1; done; echo ended", "sandbox_id": box.id}
        assert (
            texts(await mcp.call_tool("run_command", arguments, progress_callback=let_it_end))[0] == "ended\n"
        )


@pytest.mark.slow
def test_every_line_on_the_stdout_of_the_stdio_server_is_a_protocol_message(make_daemon):
    daemon = make_daemon({"default": {"min_ready": 0, "max_ready": 0}})
    hello = {
        "protocolVersion": "2024-11-05",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "0"},
    }
    call = {
        "name": "run_code",
        "arguments": {"code": 'import os; os.write(1, b"loose text"); os.system("cat");'},
    }
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": call},
        {"id": 3, "method": "tools/call", "params": call},
    ]
    # No daemon runs yet, so the server starts one, which must inherit neither stream.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    try:
        with subprocess.Popen([*VMPOOL, "mcp", "--verbose"], env=daemon.env, **pipes) as server:
            replies = []
            for message in messages:
                server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
                server.stdin.flush()
                if "id" in message:
                    replies.append(json.loads(server.stdout.readline()))
            server.stdin.close()
            assert server.stdout.read() == b""
    finally:
        assert daemon.cli("stop").returncode == 0
    assert [reply["id"] for reply in replies] == [1, 2, 3]
    assert replies[1]["result"]["content"][0] == {"type": "text", "text": "loose text"}
    assert (server.returncode, daemon.machines()) == (0, set())


@pytest.mark.slow
async def test_schemas_are_strict_their_examples_work_and_a_wrong_type_is_named(daemon):
    async with over_stdio(daemon) as mcp:
        tools = {tool.name: tool for tool in (await mcp.list_tools()).tools}
        await ask(mcp, "write_file", path="notes.txt", content="hello")
        handles = {
            "<job_id>": found("job_id", await ask(mcp, "run_command", command="true", background=True)),
            "<sandbox_id>": found("sandbox_id", await ask(mcp, "list_sandboxes")),
        }
        assert len(tools) == 13
        for name, tool in tools.items():
            schema = tool.input_schema
            jsonschema.Draft202012Validator.check_schema(schema)
            assert schema["type"] == "object"
            example = json.loads(tool.description.rpartition("Example: ")[2])
            example = {key: handles.get(value, value) for key, value in example.items()}
            jsonschema.validate(example, schema)
            for argument, field in schema["properties"].items():
                assert field["type"] in ("string", "number", "integer", "boolean")
                assert f"Bad {argument}" in await refusal(mcp, name, **example | {argument: [1]})
            assert "no argument timeout" in await refusal(mcp, name, **example, timeout=5)
            required = {key: example[key] for key in schema.get("required", ())}
            for arguments in [example] if required == example else [example, required]:
                blocks = await ask(mcp, name, **arguments)
            if name in ("create_sandbox", "fork_sandbox"):
                await ask(mcp, "kill_sandbox", sandbox_id=found("sandbox_id", blocks))
