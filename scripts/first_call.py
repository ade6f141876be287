"""Runs one cell through a real MCP client, and prints what an MCP client's configuration needs."""

import asyncio
import json
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters
from mcp.types import TextContent

import vmpool

CODE = 'import platform; f"{6 * 7}, from {platform.node()}"'


async def main() -> None:
    command = str(Path(sys.executable).with_name("vmpool"))
    settings = {name: value for name, value in os.environ.items() if name.startswith("VMPOOL_")}
    async with Client(StdioServerParameters(command=command, args=["mcp"], env=settings)) as client:
        result = await client.call_tool("run_code", {"code": CODE})
    answer = " ".join(block.text for block in result.content if isinstance(block, TextContent))
    if result.is_error or not answer.startswith("'42, from sandbox-"):
        sys.exit(f"The call failed: {answer}")
    with vmpool.Client() as daemon:
        pool = next(iter(daemon.status()["pools"].values()))
    print("To use it from your MCP client:")
    print(json.dumps({"mcpServers": {"vmpool": {"command": command, "args": ["mcp"]}}}))
    print(f"\n>>> {CODE}\n{answer}")
    print(f"That ran on {pool['runtime']} {pool['runtime_version']}, because {pool['runtime_reason']}.")


asyncio.run(main())
