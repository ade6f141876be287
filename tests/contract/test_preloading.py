"""A first cell that imports pandas finds it loaded, and no other cell can tell that it ever was."""

import pytest

from tests.support.daemon import Daemon, settings_for, share_snapshots, wait_until
from tests.support.mcp import ask, over_http, over_stdio
from vmpool.client.call import raw

pytestmark = pytest.mark.slow

POOL = {"memory_mib": 512, "preload": True}
# Only the warm-up has read a table and shown it as HTML.
WAS_PRELOADED = "import sys, pandas\n'pandas.io.formats.html' in sys.modules"
INTERPRETERS = "pgrep -fc 'python_cell[.]runner'"


def settle(daemon, preloaded=1):
    wait_until(lambda: (pool := daemon.pool())["settled"] and pool["preloaded"] >= preloaded, 60)


@pytest.fixture(scope="module")
def preloading(runtime, daemon, tmp_path_factory):
    home = tmp_path_factory.mktemp("preloading")
    share_snapshots(daemon.home, home)
    own = Daemon(home, settings_for(runtime, {"default": POOL}, server={"listen": "127.0.0.1:0"}))
    try:
        with own.start().client() as client:
            client.run_code("import pandas")
        yield own
    finally:
        own.stop()


@pytest.fixture
def box(preloading):
    """Is a sandbox as a model gets it."""
    settle(preloading)
    with preloading.client() as client:
        call = raw("create")
        call.for_a_model = True
        with client.get(client._transport.send(call)["id"]) as sandbox:
            yield sandbox
        sandbox.kill()


async def test_vmpool_mcp_has_pandas_ready_for_a_model_that_first_writes_a_file(make_daemon):
    own = make_daemon({"default": POOL}).start()
    with own.client() as client:
        assert client.run_code("6 * 7").value == "42"
    settle(own, preloaded=0)
    assert own.pool()["preloaded"] == 0
    async with over_stdio(own) as model:
        settle(own)
        await ask(model, "write_file", path="sales.csv", content="amount\n1\n2\n")
        assert await ask(model, "run_code", code=WAS_PRELOADED) == ["True"]
        assert await ask(model, "run_code", code="int(pandas.read_csv('sales.csv').amount.sum())") == ["3"]


async def test_over_http_a_model_gets_it_in_a_fresh_sandbox_and_in_one_that_lasts(preloading):
    async with over_http(preloading, preloading.token()) as model:
        settle(preloading)
        assert (await ask(model, "run_code", code=WAS_PRELOADED))[0] == "True"
        settle(preloading)
        await ask(model, "create_sandbox")
        with preloading.client() as client:
            (made,) = client.list()
            assert await ask(model, "run_code", code=WAS_PRELOADED, sandbox_id=made.id) == ["True"]
            client.get(made.id).kill()


def test_each_clone_draws_its_own_numbers_and_plain_runs_get_plain_clones(preloading):
    drawn = set()
    with preloading.client() as client:
        for _ in range(2):
            settle(preloading)
            assert client.run_code(INTERPRETERS, language="bash").stdout == "1\n"
            cell = client.run_code(
                f"import numpy, random\n{WAS_PRELOADED}, numpy.random.rand(), random.random()"
            )
            was_preloaded, *numbers = cell.value.strip("()").split(", ")
            assert was_preloaded == "True"
            drawn.update(numbers)
    assert len(drawn) == 4


def test_another_first_cell_gets_a_plain_interpreter_and_the_memory_back(box):
    assert box.run_command(INTERPRETERS).stdout == "2\n"
    assert box.run_code("import sys\n'pandas' in sys.modules or 'numpy' in sys.modules").value == "False"
    wait_until(lambda: box.run_command(INTERPRETERS).stdout == "1\n")
    assert box.run_code(WAS_PRELOADED).value == "False"


@pytest.mark.parametrize("directory", ["$(python3 -m site --user-site)", "."])
def test_a_pandas_that_the_user_installed_or_wrote_is_the_one_that_is_imported(box, directory):
    box.run_command(f"mkdir -p {directory} && echo 'mine = 1' > {directory}/pandas.py")
    assert box.run_code("import pandas\npandas.mine").value == "1"


def test_a_variable_that_numpy_reads_on_import_takes_effect(box):
    assert box.run_code(WAS_PRELOADED, env={"NPY_DISABLE_CPU_FEATURES": ""}).value == "False"


def test_a_command_may_use_the_memory_that_the_preloaded_interpreter_held(box):
    fill = "import time; held = [(bytearray(b'x') * (10 << 20), time.sleep(0.02)) for _ in range(40)]"
    assert box.run_command(f'python3 -c "{fill}"').exit_code == 0
    assert box.run_command(INTERPRETERS).stdout == "1\n"


def test_it_survives_a_pause_and_a_fork(box):
    box.run_command("true")
    box.pause()
    box.resume()
    (child,) = box.fork(1)
    with child:
        assert [each.run_code(WAS_PRELOADED).value for each in (box, child)] == ["True", "True"]


def test_the_clones_follow_a_changed_pool_and_go_when_it_opts_out(make_daemon, runtime):
    own = make_daemon({"default": POOL})
    with own.start().client() as client:
        client.run_code("import pandas")
        settle(own)
        own.reconfigure(settings_for(runtime, {"default": POOL | {"sudo": True}}))
        settle(own)
        as_root = f"import subprocess\n{WAS_PRELOADED}, subprocess.getoutput('sudo id -u')"
        assert client.run_code(as_root).value == "(True, '0')"
        own.reconfigure(settings_for(runtime, {"default": POOL | {"preload": False}}))
        assert client.run_code(WAS_PRELOADED).value == "False"
        settle(own, preloaded=0)
        assert own.pool()["preloaded"] == 0
