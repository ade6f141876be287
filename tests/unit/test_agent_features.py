"""The host asks an agent only for what that agent says it can do."""

import pytest

from guest_agent import features
from guest_agent.main import HANDLERS
from tests.support.fake_runtime import Agent
from vmpool import BadRequest
from vmpool.agent.link import AgentLink

SLEW = {"timeout_s": 5, "clock_ns": 1, "slew": True}
EVERYTHING = {kind: sorted(names) for kind, names in features.CURRENT.items()}


async def renew(offered, arguments):
    async def dial():
        return agent.accept()

    agent = Agent({})
    agent.features = offered
    link = AgentLink(dial, lambda *_: pytest.fail("the agent failed"))
    try:
        await link.connect(5)
        return await link.call("renew", arguments)
    finally:
        link.close(BadRequest("closed"))
        agent.close()


def test_every_handler_is_listed():
    assert features.CURRENT.keys() == {*HANDLERS, "watch"}


@pytest.mark.parametrize("offered", [None, {"renew": ["timeout_s", "clock_ns", ["slew"], 7], "cell": 1}])
async def test_an_argument_that_the_agent_does_not_offer_is_refused_by_name(offered):
    assert await renew(offered, {"timeout_s": 5, "clock_ns": 1}) == {}
    with pytest.raises(BadRequest, match=r"older vmpool.* the argument 'slew' of 'renew'"):
        await renew(offered, SLEW)


async def test_an_operation_that_the_agent_does_not_offer_is_refused_by_name():
    assert await renew(EVERYTHING, SLEW) == {}
    with pytest.raises(BadRequest, match="the operation 'renew'"):
        await renew({}, SLEW)


def test_the_work_of_a_job_is_checked_too():
    work = {"kind": "command", "max_cpu_s": 1}
    assert "'max_cpu_s' of 'command'" in features.first_unknown(features.CURRENT, "job.start", {"work": work})
