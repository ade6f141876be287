import pytest


@pytest.fixture
def owner(make_token):
    return make_token()


@pytest.fixture
def box(daemon, owner):
    with daemon.client(owner) as client, client.create() as box:
        yield box
