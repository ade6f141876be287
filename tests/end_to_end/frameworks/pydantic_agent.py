"""Runs the script under pydantic-ai's default settings."""

import os
import sys

from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.function import FunctionModel
from script import Script

script = Script()


def respond(messages, _):
    call = script.next_call(str(messages[-1].parts[-1].content))
    return ModelResponse([ToolCallPart(*call) if call else TextPart("finished")])


toolset = MCPToolset(StdioTransport(sys.argv[2], sys.argv[3:], env=dict(os.environ)))
print(Agent(FunctionModel(respond), toolsets=[toolset]).run_sync("Go").output)
