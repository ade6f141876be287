"""Analyses a CSV file in a sandbox, and gets a chart back over MCP.

Usage: python chart_from_csv.py SALES.csv CHART.png     (the columns are `region` and `amount`)
"""

import asyncio
import base64
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters
from mcp.types import ImageContent, TextContent

ANALYSIS = """
import pandas as pd

sales = pd.read_csv("sales.csv", sep=None, engine="python", encoding="utf-8-sig")
totals = sales.groupby("region")["amount"].sum()
totals.plot.bar(title="Sales by region", rot=0)
print(totals.to_string(header=False))
"""


async def main(table: Path, chart: Path) -> None:
    server = StdioServerParameters(command=sys.executable, args=["-m", "vmpool", "mcp"], env=dict(os.environ))
    upload = {
        "path": "sales.csv",
        "content": base64.b64encode(table.read_bytes()).decode(),
        "encoding": "base64",
    }
    async with Client(server) as client:
        await client.call_tool("write_file", upload)
        result = await client.call_tool("run_code", {"code": ANALYSIS})
    print(*(block.text for block in result.content if isinstance(block, TextContent)), end="")
    images = [block for block in result.content if isinstance(block, ImageContent)]
    if not images:
        sys.exit("No chart came back.")
    chart.write_bytes(base64.b64decode(images[0].data))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(*map(Path, sys.argv[1:])))
