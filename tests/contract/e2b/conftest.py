import os

import e2b
import e2b_code_interpreter
import pytest
from anyio.from_thread import start_blocking_portal

from tests.support.e2b import Awaited, settings_of
from vmpool.deadlines import SCALE


@pytest.fixture(scope="package")
def api_key(daemon):
    return daemon.token("--allow-list", "--tenant", "e2b")


@pytest.fixture(autouse=True)
def point_at(daemon, api_key, monkeypatch):
    """Before any test can reach for E2B's own service."""

    def point(target, token):
        for name, value in settings_of(target, token).items():
            monkeypatch.setenv(name, value)

    for name in [name for name in os.environ if name.startswith("E2B_")]:
        monkeypatch.delenv(name)
    point(daemon, api_key)
    yield point
    with daemon.client(api_key) as client:
        for left in client.list():
            left.kill()
        for snapshot in client.list_snapshots():
            client.remove_snapshot(snapshot.name)


@pytest.fixture(scope="package")
def portal():
    with start_blocking_portal() as started:
        yield started


# The lab is slow, and the two differ only on the client's side.
@pytest.fixture(params=["sync", "async"] if SCALE == 1 else ["sync"])
def flavour(request, portal):
    return lambda package: (
        package.Sandbox if request.param == "sync" else Awaited(package.AsyncSandbox, portal)
    )


@pytest.fixture
def sandboxes(flavour):
    return flavour(e2b)


@pytest.fixture
def box(sandboxes):
    return sandboxes.create()


@pytest.fixture
def interpreters(flavour):
    return flavour(e2b_code_interpreter)


@pytest.fixture
def notebook(interpreters):
    return interpreters.create(envs={"KEPT": "sandbox"})
