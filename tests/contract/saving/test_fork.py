"""Forks: independent copies of a sandbox that goes on."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import output_of, value_of
from tests.support.mcp import ask, over_http
from tests.support.saved import furnish, has_its_state
from tests.support.service import call, service_of, settle
from vmpool import AsyncClient, AtCapacity, BadRequest, HostError, SandboxGone
from vmpool.guests.restorer import Restorer


@pytest.fixture(autouse=True)
def no_copies_left(client):
    yield
    for box in client.list():
        box.kill()


@pytest.mark.lab
@pytest.mark.slow
def test_forks_and_a_fork_of_a_fork_have_the_state_and_go_their_own_ways(client):
    parent = client.create(env={"A": "b"}, labels={"job": "7"})
    furnish(parent)
    first, second = parent.fork(2)
    value_of(first, "kept.append('first')")
    first.write_file("only-first", "")
    (grandchild,) = first.fork()
    first.kill()
    family = [parent, second, grandchild]
    assert all(map(has_its_state, family))
    assert [value_of(box, "len(kept)") for box in family] == ["1", "1", "2"]
    assert [box.run_command("test -e only-first").exit_code for box in family] == [1, 1, 0]
    before = time.time()
    rows = [
        output_of(box, "date +%s.%N; hostname; head -c 9 /dev/urandom | base64; echo $A").split()
        for box in family
    ]
    assert all(before - 1 < float(row[0]) < time.time() + 1 for row in rows)
    assert [len(set(column)) for column in zip(*rows, strict=True)][1:] == [3, 3, 1]
    assert len({box.id for box in family}) == 3
    assert (grandchild.tenant, grandchild.labels) == (parent.tenant, {"job": "7"})


def test_a_running_cell_goes_on_in_the_parent_and_is_interrupted_in_the_child(box):
    code = """
import os, time
kept = 42
open("begun", "a").write("once")
while not os.path.exists("go"):
    time.sleep(0.02)
kept += 1
"done"
"""
    with ThreadPoolExecutor() as threads:
        running = threads.submit(value_of, box, code)
        wait_until(lambda: box.run_command("test -s begun").exit_code == 0)
        (child,) = box.fork()
        assert value_of(child, "kept") == "42"
        box.write_file("go", "")
        assert running.result() == "'done'"
    assert (value_of(box, "kept"), box.read_file("begun")) == ("43", b"once")


@pytest.mark.slow
def test_generators_diverge_unless_the_user_seeded_them(box):
    value_of(box, "import random, ssl, numpy; own = random.Random(); rng = numpy.random.default_rng()")
    value_of(box, "import random, numpy; random.seed(1); numpy.random.seed(1)", context="seeded")
    value_of(box, "own = random.Random(1); rng = numpy.random.default_rng(1)", context="seeded")
    value_of(box, "var crypto = require('crypto'); crypto.randomUUID(); crypto.randomInt(9)", "javascript")
    value_of(box, "Math.random()", "javascript")
    waiting = "import os, random, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nrandom.random()"
    value_of(box, "import random", context="busy")
    box.start_code(waiting, context="busy")
    family = [box, *box.fork(2)]
    family += family[1].fork()

    def kinds(code, language="python", **options):
        return len({value_of(member, code, language, **options) for member in family})

    for draw in ("random.random()", "numpy.random.rand()", "own.random()", "rng.random()"):
        assert (kinds(draw), kinds(draw, context="seeded")) == (4, 1)
    assert kinds("ssl.RAND_bytes(8)") == 4
    for draw in ("Math.random()", "crypto.randomBytes(8)", "crypto.randomUUID()", "crypto.randomInt(1e12)"):
        assert kinds(draw, "javascript") == 4, draw
    for member in family:
        member.write_file("go", "")
    assert len({member.jobs()[0].wait().value for member in family} - {None}) == 4


def test_a_fork_names_the_other_processes_that_it_copied(box):
    value_of(box, "1")
    assert box.fork()[0].run_code("1").notes == []
    furnish(box)
    (child,) = box.fork()
    assert "these processes were copied with it: sleep." in child.run_code("1").notes[0]
    assert child.run_code("1").notes == box.run_code("1").notes == []


async def test_the_async_client_forks_pauses_and_saves(daemon):
    async with AsyncClient(daemon.url) as client, await client.create() as box:
        await box.run_code(
            "import pickle, random; kept = pickle.loads(pickle.dumps(random.seed)) is random.seed"
        )
        (child,) = await box.fork()
        await child.pause()
        assert (await child.snapshot("async")).name == (await client.get_snapshot("async")).name
        assert (await child.run_code("kept")).value == "True"
        await client.remove_snapshot("async")


def test_a_fork_is_refused_whole_where_there_is_no_room(client, box):
    with pytest.raises(AtCapacity):
        box.fork(100)
    with pytest.raises(BadRequest, match="Bad count"):
        box.fork(0)
    assert len(client.list()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["failure", "cancellation", "kill"])
async def test_a_fork_that_cannot_finish_leaves_nothing(make_daemon, monkeypatch, fault):
    unstarted = make_daemon({"default": {"min_ready": 0, "max_ready": 0}})
    renew, renewed = Restorer._renew, []

    async def renew_two(restorer, guest, is_new):
        await renew(restorer, guest, is_new)
        renewed.append(guest)
        if len(renewed) == 3 and fault == "failure":
            raise OSError(5, "injected")
        if len(renewed) == 3:
            forking.cancel()

    async with service_of(unstarted) as service:
        parent = (await call(service, "create"))["id"]
        await settle(service)
        machines = unstarted.machines()
        monkeypatch.setattr(Restorer, "_renew", renew_two)
        forking = asyncio.create_task(call(service, "fork", sandbox=parent, count=3))
        if fault == "kill":
            while not any(unstarted.home.glob("saved/*")):
                await asyncio.sleep(0)
            await call(service, "kill", sandbox=parent)
        with pytest.raises({"failure": HostError, "kill": SandboxGone}.get(fault, asyncio.CancelledError)):
            await forking
        assert unstarted.machines() <= machines
        assert (
            service.local.admission.total.sandboxes
            == len(service.local.sandboxes.resident)
            == (fault != "kill")
        )
        if fault != "kill":
            assert (await call(service, "run_code", sandbox=parent, code="6 * 7"))["value"] == "42"
    assert (unstarted.machines(), list(unstarted.home.glob("saved/*"))) == (set(), [])


@pytest.mark.slow
async def test_a_model_and_a_shell_user_can_fork_their_own_sandboxes_alone(daemon, make_token):
    token = make_token()
    with daemon.client(token) as client, daemon.client(make_token()) as stranger:
        box = client.create()
        furnish(box)
        async with over_http(daemon, token) as mcp:
            lines, note = await ask(mcp, "fork_sandbox", sandbox_id=box.id, count=2)
        assert "copied with it: sleep" in note
        ids = [*lines.replace("sandbox_id=", "").split(), *daemon.cli("fork", box.id).stdout.split()]
        assert [has_its_state(client.get(child)) for child in ids] == [True] * 3
        box._transport = stranger._transport
        for attempt in (box.fork, box.pause, box.resume, lambda: box.snapshot("theirs")):
            with pytest.raises(SandboxGone, match="There is no sandbox"):
                attempt()
