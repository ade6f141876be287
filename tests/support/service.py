"""The service in the test's own process, on real machines."""

import asyncio
from contextlib import asynccontextmanager, closing

from vmpool.agent.call_id import CallId
from vmpool.config import load_config
from vmpool.deadlines import SCALE
from vmpool.service.api.context import Context
from vmpool.service.api.dispatch import Api
from vmpool.service.caller import Caller
from vmpool.service.service import Service
from vmpool.service.state import LocalState
from vmpool.service.store import Store


@asynccontextmanager
async def service_of(unstarted):
    """It does no upkeep, so nothing happens but what the test causes."""
    config = load_config(str(unstarted.config))
    with closing(Store(unstarted.home)) as store:
        service = Service(LocalState(config, unstarted.home, store), lambda: config)
        try:
            await service.start()
            yield service
        finally:
            service.local.phase.end("stopping", discards=True)
            await service.wind_down()
            await service.close()


async def call(service, method, **parameters):
    context = Context(Caller("tenant"), lambda *_: None, CallId.new(), "test")
    return await Api(service).call(context, method, parameters)


async def settle(service):
    while not service.pools.status()["default"]["settled"]:
        await asyncio.sleep(0.01 * SCALE)
