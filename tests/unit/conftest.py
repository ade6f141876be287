import pytest

from tests.support.fake_host import FakeHost, fake_config


@pytest.fixture
async def start_host():
    """Starts the real service on the fake runtime, with the configuration's sections as given."""
    hosts = []

    async def start(pools=None, **sections):
        hosts.append(host := FakeHost(fake_config(pools, **sections)))
        await host.start()
        return host

    yield start
    for host in hosts:
        await host.close()


@pytest.fixture
async def host(start_host):
    return await start_host({"default": {"allow": ["example.com"]}})
