"""Runs the script under the OpenAI Agents SDK's default settings."""

import asyncio
import os
import sys

from agents import Agent, Runner, set_tracing_disabled
from agents.mcp import MCPServerStdio
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from script import Script

script = Script()


def respond(request):
    call = script.next_call(str(request.input[-1].get("output", "")))
    return [function_call(*call, call_id=os.urandom(4).hex()) if call else assistant_message("finished")]


async def main():
    set_tracing_disabled(True)
    model = ScriptedModel([ModelStep.respond(respond) for _ in range(20)])
    async with MCPServerStdio(
        {"command": sys.argv[2], "args": sys.argv[3:], "env": dict(os.environ)}
    ) as server:
        agent = Agent(name="analyst", model=model, mcp_servers=[server])
        print((await Runner.run(agent, "Go")).final_output)


asyncio.run(main())
