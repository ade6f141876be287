"""Defines the MCP server: its tools, progress, and the turning of errors into results."""

import asyncio
from contextlib import suppress
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, Tool, ToolAnnotations
from pydantic import ValidationError

from vmpool import __version__
from vmpool.errors import FileError, NotFound, VmpoolError
from vmpool.fronts.mcp.arguments import plain_schema, tidied
from vmpool.fronts.mcp.backend import Backend, Declined
from vmpool.fronts.mcp.file_tools import FileTools
from vmpool.fronts.mcp.render import remark, text_result
from vmpool.fronts.mcp.run_tools import RunTools
from vmpool.fronts.mcp.sandbox_tools import SandboxTools
from vmpool.fronts.mcp.waiting import ClientHabits, ToolCall, current_call
from vmpool.text import printable

_PROGRESS_EVERY_S = 5
_MAX_CLIENTS = 10_000
_FRESH_SANDBOXES = "Without sandbox_id, each call gets a fresh sandbox; use create_sandbox to keep state."
_READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_ADDS = ToolAnnotations(destructive_hint=False, open_world_hint=False)
_CHANGES = ToolAnnotations(open_world_hint=False)
_RUNS = ToolAnnotations(open_world_hint=True)


class ToolServer(MCPServer[Any]):
    """Serves vmpool's tools on a backend. `wait_s` says how long its clients wait, if that is known."""

    def __init__(self, backend: Backend, wait_s: float | None = None, **options: Any) -> None:
        super().__init__(
            "vmpool",
            version=__version__,
            log_level=None,
            subscriptions=False,
            middleware=[self._notice_listing],
            **options,
        )
        self._backend = backend
        self._wait_s = wait_s
        self._offered: dict[str, Tool] = {}
        self._clients: dict[str, ClientHabits] = {}
        run, files, sandboxes = RunTools(backend), FileTools(backend), SandboxTools(backend)
        tools: list[tuple[Any, ToolAnnotations]] = [
            (run.run_code, _RUNS),
            (run.run_command, _RUNS),
            (run.job, _CHANGES),
            # It runs the guest's Python to scale an image.
            (files.read_file, _ADDS),
            (files.write_file, _CHANGES),
            (files.edit_file, _CHANGES),
            (files.list_files, _READS),
            (files.export_file, _ADDS),
            (sandboxes.port_url, _ADDS),
            (sandboxes.create_sandbox, _ADDS),
            (sandboxes.fork_sandbox, _ADDS),
            (sandboxes.list_sandboxes, _READS),
            (sandboxes.kill_sandbox, _CHANGES),
        ]
        for tool, annotations in tools:
            description = " ".join(tool.__doc__.split())
            self.add_tool(tool, description=description, annotations=annotations, structured_output=False)

    async def list_tools(self) -> list[Tool]:
        """Lists the tools that the caller may use, with plain schemas."""
        tools, hidden = await self._all_tools(), self._backend.hidden_tools
        default_sandbox = self._backend.default_sandbox or _FRESH_SANDBOXES
        description = (tools["run_code"].description or "").replace("{default_sandbox}", default_sandbox)
        tools = {**tools, "run_code": tools["run_code"].model_copy(update={"description": description})}
        return [tool for name, tool in tools.items() if name not in hidden]

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        """Runs a tool while reporting progress, and turns bad arguments and vmpool's errors into results."""
        assert context
        if tool := (await self._all_tools()).get(name):
            arguments, known = tidied(arguments, tool.input_schema), tool.input_schema["properties"]
            # The SDK would drop a misspelt argument, and the call would run with the default in its place.
            if unknown := arguments.keys() - known:
                problem = f"{name} has no argument {printable(min(unknown), 40)}."
                return text_result(f"{problem} It takes: {', '.join(known) or 'none'}.", is_error=True)
        habits, request = self._habits(serves_a_model=False), context.request_context
        client = request.session.client_params
        call = habits.new_call(
            client.client_info.name if client else None, "progress_token" in (request.meta or {})
        )
        current_call.set(call)
        sandbox_id = str(arguments["sandbox_id"])[:64] if "sandbox_id" in arguments else None
        progress = asyncio.create_task(_report_progress(context, call))
        try:
            result = await self._run_tool(name, arguments, context)
        except asyncio.CancelledError:
            habits.learn_from(call)
            if name in ("run_code", "run_command") and (sandbox_id or self._backend.default_sandbox):
                habits.note_cancel(sandbox_id, name, call)
            raise
        finally:
            progress.cancel()
        if isinstance(result, CallToolResult) and (notes := call.notes + habits.take_cancel(sandbox_id)):
            result.content.append(remark(*notes))
        return result

    async def _run_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any]
    ) -> CallToolResult | InputRequiredResult:
        try:
            return await super().call_tool(name, arguments, context)
        except ToolError as error:
            cause = error.__cause__
            # Some frameworks end a run at the second error in a row, and a model often looks in vain.
            if isinstance(cause, Declined | FileError | NotFound) and name != "write_file":
                return CallToolResult(content=[remark(str(cause))])
            if isinstance(cause, VmpoolError):
                return text_result(str(cause), is_error=True)
            if isinstance(cause, ValidationError):
                problems = (f"Bad {problem['loc'][0]}: {problem['msg']}." for problem in cause.errors())
                return text_result(" ".join(problems), is_error=True)
            raise

    async def _all_tools(self) -> dict[str, Tool]:
        if not self._offered:
            self._offered = {
                tool.name: tool.model_copy(update={"input_schema": plain_schema(tool.input_schema)})
                for tool in await super().list_tools()
            }
        return self._offered

    async def _notice_listing(self, ctx: Any, call_next: Any) -> Any:
        if ctx.method == "tools/list":
            self._habits(serves_a_model=True)
        return await call_next(ctx)

    def _habits(self, serves_a_model: bool) -> ClientHabits:
        """Returns what is known of the client. Only the latest clients are remembered."""
        client = self._backend.client
        habits = self._clients.pop(client, None) or ClientHabits(serves_a_model, self._wait_s)
        self._clients[client] = habits
        if len(self._clients) > _MAX_CLIENTS:
            del self._clients[next(iter(self._clients))]
        return habits


async def _report_progress(context: Context[Any, Any], call: ToolCall) -> None:
    """Keeps clients from giving up on a long call, and shows their users what it does."""
    with suppress(Exception):
        while True:
            await asyncio.sleep(_PROGRESS_EVERY_S)
            message = call.last_line or f"Running for {call.elapsed_s:.0f} s"
            await context.report_progress(round(call.elapsed_s), None, message)
