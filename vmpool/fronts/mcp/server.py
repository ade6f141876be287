"""Defines the MCP server: its tools, their schemas, progress, and the turning of errors into results."""

import asyncio
import itertools
from contextlib import suppress
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, Tool, ToolAnnotations
from pydantic import ValidationError

from vmpool import __version__
from vmpool.errors import VmpoolError
from vmpool.fronts.mcp.backend import Backend
from vmpool.fronts.mcp.file_tools import FileTools
from vmpool.fronts.mcp.render import text_result
from vmpool.fronts.mcp.run_tools import RunTools
from vmpool.text import printable

_PROGRESS_EVERY_S = 5
_READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_ADDS = ToolAnnotations(destructive_hint=False, open_world_hint=False)
_CHANGES = ToolAnnotations(open_world_hint=False)
_RUNS = ToolAnnotations(open_world_hint=True)


def _plain_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Gives each argument one type and no title: strict clients want that, and it saves tokens."""
    properties = {}
    for name, field in schema.get("properties", {}).items():
        merged = {**field, **field.get("anyOf", [{}])[0]}
        properties[name] = {k: v for k, v in merged.items() if k not in ("anyOf", "title") and v is not None}
    required = {"required": schema["required"]} if "required" in schema else {}
    return {"type": "object", "properties": properties, **required, "additionalProperties": False}


class ToolServer(MCPServer[Any]):
    """Serves vmpool's tools on a backend."""

    def __init__(self, backend: Backend, **options: Any) -> None:
        super().__init__("vmpool", version=__version__, log_level=None, subscriptions=False, **options)
        self._backend = backend
        self._offered: dict[str, Tool] = {}
        run, files = RunTools(backend), FileTools(backend)
        tools: list[tuple[Any, ToolAnnotations]] = [
            (run.run_code, _RUNS),
            (run.run_command, _RUNS),
            (run.job, _CHANGES),
            # It runs the guest's Python to scale an image.
            (files.read_file, _ADDS),
            (files.write_file, _CHANGES),
            (files.list_files, _READS),
            (run.port_url, _ADDS),
            (run.create_sandbox, _ADDS),
            (run.fork_sandbox, _ADDS),
            (run.list_sandboxes, _READS),
            (run.kill_sandbox, _CHANGES),
        ]
        for tool, annotations in tools:
            description = " ".join(tool.__doc__.split()).replace("{default_sandbox}", backend.default_sandbox)
            self.add_tool(tool, description=description, annotations=annotations, structured_output=False)

    async def list_tools(self) -> list[Tool]:
        """Lists the tools that the caller may use, with plain schemas."""
        if not self._offered:
            for tool in await super().list_tools():
                self._offered[tool.name] = tool.model_copy(
                    update={"input_schema": _plain_schema(tool.input_schema)}
                )
        return [
            tool for name, tool in self._offered.items() if name != "list_sandboxes" or self._backend.may_list
        ]

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        """Runs a tool while reporting progress, and turns bad arguments and vmpool's errors into results."""
        # The SDK would drop a misspelt argument, and the call would run with the default in its place.
        for tool in await self.list_tools():
            known = tool.input_schema["properties"]
            if tool.name == name and (unknown := arguments.keys() - known):
                problem = f"{name} has no argument {printable(min(unknown), 40)}."
                return text_result(f"{problem} It takes: {', '.join(known) or 'none'}.", is_error=True)
        progress = asyncio.create_task(_report_progress(context))
        try:
            return await super().call_tool(name, arguments, context)
        except ToolError as error:
            if isinstance(error.__cause__, VmpoolError):
                return text_result(str(error.__cause__), is_error=True)
            if isinstance(error.__cause__, ValidationError):
                problems = (
                    f"Bad {problem['loc'][0]}: {problem['msg']}." for problem in error.__cause__.errors()
                )
                return text_result(" ".join(problems), is_error=True)
            raise
        finally:
            progress.cancel()


async def _report_progress(context: Context[Any, Any] | None) -> None:
    """Keeps clients from giving up on a long call."""
    if not context:
        return
    with suppress(Exception):
        for elapsed_s in itertools.count(_PROGRESS_EVERY_S, _PROGRESS_EVERY_S):
            await asyncio.sleep(_PROGRESS_EVERY_S)
            await context.report_progress(elapsed_s, None, f"Running for {elapsed_s} s")
