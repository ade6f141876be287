import shutil
import signal

import hypothesis
import pytest
import uvloop

from tests.support.daemon import LOGS, Daemon, settings_for, share_snapshots
from tests.support.images import build, busybox, make_image, small_python
from vmpool.deadlines import SCALE
from vmpool.host import cgroups

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=200
)
hypothesis.settings.load_profile("seeded")

# In a background job SIGINT is ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--runtime", choices=["gvisor", "firecracker"], default="gvisor")
    parser.addoption("--kubernetes", action="store_true", help="Also run the tests that need its programs.")
    parser.addoption("--conda", action="store_true", help="Also run the tests on conda-forge's Python.")


def pytest_collection_modifyitems(config, items):
    """A test marked for one runtime is about that runtime alone. Nothing is ever skipped."""
    unwanted = {"gvisor" if config.getoption("--runtime") == "firecracker" else "firecracker"}
    if not config.getoption("--kubernetes"):
        unwanted.add("kubernetes")
    if cgroups.version() == 1:
        unwanted.add("cgroup2")
    if not config.getoption("--conda"):
        unwanted.add("conda")
    left_out = [item for item in items if any(map(item.get_closest_marker, unwanted))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        item.add_marker(pytest.mark.timeout(180 * SCALE))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """Shows what the daemons logged during a test that failed, since CI keeps none of its files."""
    report = yield
    if report.failed:
        for log in sorted(LOGS):
            if log.exists() and log.stat().st_mtime >= call.start:
                last_lines = log.read_text(errors="replace").splitlines()[-15:]
                report.sections.append(
                    (f"{log.parent.name}/log", "\n".join(line[:300] for line in last_lines))
                )
    return report


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session")
def runtime(request):
    return request.config.getoption("--runtime")


@pytest.fixture(scope="session")
def daemon(runtime, tmp_path_factory):
    """Shared by the tests that leave a daemon as they found it."""
    pools = {"default": {}, "sudo": {"sudo": True, "min_ready": 0, "max_ready": 0}}
    shared = Daemon(
        tmp_path_factory.mktemp("shared"), settings_for(runtime, pools, server={"listen": "127.0.0.1:0"})
    )
    try:
        yield shared.start()
    finally:
        shared.stop()


@pytest.fixture
def make_daemon(runtime, daemon, tmp_path_factory):
    """Gives daemons that are not started yet, and stops them afterwards."""
    made = []

    def make(pools=None, namespace=None, **sections):
        home = tmp_path_factory.mktemp("home")
        share_snapshots(daemon.home, home)
        made.append(Daemon(home, settings_for(runtime, pools, **sections), namespace))
        return made[-1]

    yield make
    for own in made:
        own.stop()


@pytest.fixture
def client(daemon):
    with daemon.client() as connected:
        yield connected


@pytest.fixture
def box(client):
    with client.create() as sandbox:
        yield sandbox
    # `with` leaves a paused one alone.
    sandbox.kill()


@pytest.fixture
def make_token(daemon):
    return daemon.token


@pytest.fixture(scope="session")
def add_small_template(runtime, tmp_path_factory):
    """Puts the template `small` into a state directory, for tests that copy or send a whole image."""
    builder = Daemon(tmp_path_factory.mktemp("builder"), settings_for(runtime))
    make_image(builder.home, [busybox(), small_python()])
    build(builder, "--archive", builder.home / "layout", name="small")
    return lambda home: shutil.copytree(builder.home / "templates", home / "templates")
