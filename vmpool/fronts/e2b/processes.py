"""Serves the procedures on commands and terminals."""

import base64
import signal
from collections.abc import Awaitable
from typing import Any, Literal

from vmpool.fronts.e2b import connect
from vmpool.fronts.e2b.connect import Message, Procedure
from vmpool.fronts.e2b.exchange import Exchange, parse
from vmpool.fronts.e2b.failures import Failure
from vmpool.text import decoded

_SIGNAL_WORDS = {signal.SIGKILL.value: "killed", signal.SIGTERM.value: "terminated"}


class Program(Message):
    """Describes the program to run."""

    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class Size(Message):
    """Gives a terminal's columns and rows."""

    cols: int = 0
    rows: int = 0


class Terminal(Message):
    """Describes a terminal."""

    size: Size = Size()


class Start(Message):
    """Asks to start a process."""

    process: Program
    pty: Terminal | None = None
    tag: str | None = None
    stdin: bool = True


class Selector(Message):
    """Picks a process by its pid or its tag."""

    pid: int | None = None
    tag: str | None = None


class OnProcess(Message):
    """Names a process."""

    process: Selector


class Input(Message):
    """Holds bytes for a process's stdin or terminal."""

    stdin: bytes = b""
    pty: bytes = b""


class WithInput(Message):
    """Carries input."""

    input: Input


class SendInput(OnProcess, WithInput):
    """Asks to write to a process."""


class StreamedInput(Message):
    """Holds one message of a stream of input: the process, or data for it."""

    start: OnProcess | None = None
    data: WithInput | None = None


class SendSignal(OnProcess):
    """Asks to signal a process."""

    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"]


class Update(OnProcess):
    """Asks to resize a process's terminal."""

    pty: Terminal


async def start(exchange: Exchange, request: Start) -> None:
    """Starts a process, and streams its output until it ends."""
    program, terminal = request.process, request.pty
    parameters = {
        "argv": [program.cmd, *program.args],
        "env": program.envs,
        "cwd": program.cwd,
        "user": connect.user_of(exchange),
        "open_stdin": request.stdin,
        "terminal": terminal and [terminal.size.cols or 80, terminal.size.rows or 24],
        "tag": request.tag or None,
        "timeout_s": connect.timeout_s(exchange),
    }
    await _follow(exchange, "process.start", parameters)


async def reconnect(exchange: Exchange, request: OnProcess) -> None:
    """Streams the output of a process that is running."""
    await _follow(exchange, "process.follow", request.process.model_dump())


async def _follow(exchange: Exchange, method: str, parameters: dict[str, Any]) -> None:
    has_terminal = False

    def send(event: object) -> Awaitable[None]:
        return exchange.write(connect.frame({"event": event}))

    def emit(stream: str, data: Any) -> Awaitable[None] | None:
        nonlocal has_terminal
        if stream == "job":
            pid, has_terminal = data
            return send({"start": {"pid": pid}})
        if stream == "event":
            return None
        return send({"data": {"pty" if has_terminal else stream: base64.b64encode(data).decode()}})

    with connect.kept_alive(exchange, {"event": {"keepalive": {}}}):
        done = await exchange.call_inside(method, parameters, emit=emit)
    if done["timed_out"] or done["running"]:
        raise Failure(504, " ".join(done["notes"]) or "The stream lasted as long as a sandbox may.")
    if done["notes"] and done["exit_code"] == 0:
        # The SDKs show the `error` only of a command that failed.
        await send({"data": {"pty" if has_terminal else "stderr": _as_stderr(done["notes"])}})
    await send({"end": _end(done)})


def _as_stderr(notes: list[str]) -> str:
    return base64.b64encode("".join(f"[vmpool] {note}\n" for note in notes).encode()).decode()


def _end(done: dict[str, Any]) -> dict[str, Any]:
    """Returns the event for a process's end.

    The notes say why a command failed where the sandbox was the cause, as after a denied connection.
    """
    if number := done["signal"]:
        end = {"exitCode": -1, "exited": False, "status": f"signal: {_SIGNAL_WORDS.get(number, number)}"}
    else:
        end = {"exitCode": done["exit_code"], "exited": True, "status": f"exit status {done['exit_code']}"}
    return end | {"error": ". ".join([end["status"], *done["notes"]])} if end["exitCode"] else end


async def list_all(exchange: Exchange, _: Message) -> dict[str, Any]:
    """Lists the commands that are running."""

    def describe(found: dict[str, Any]) -> dict[str, Any]:
        cmd, *args = map(decoded, found["argv"])
        directory = {"cwd": decoded(found["cwd"])} if found["cwd"] else {}
        tag = {"tag": found["tag"]} if found["tag"] else {}
        return {
            "pid": found["pid"],
            **tag,
            "config": {"cmd": cmd, "args": args, "envs": found["env"], **directory},
        }

    return {"processes": [*map(describe, await exchange.call_inside("process.list", {}))]}


async def _write(exchange: Exchange, target: OnProcess, given: Input, close: bool = False) -> None:
    parameters = {**target.process.model_dump(), "data": given.stdin + given.pty, "close": close}
    await exchange.call_inside("job.write", parameters)


async def send_input(exchange: Exchange, request: SendInput) -> None:
    """Writes to a process's stdin or terminal."""
    await _write(exchange, request, request.input)


async def stream_input(exchange: Exchange, _: None) -> None:
    """Writes each message of the request to the process that was last named."""
    target = None
    async for text in connect.messages(exchange):
        message = parse(StreamedInput, text)
        if not (target := message.start or target):
            raise Failure(400, "The first message must name the process.")
        if message.start or message.data:
            await _write(exchange, target, message.data.input if message.data else Input())
    await exchange.write(connect.frame({}))


async def close_stdin(exchange: Exchange, request: OnProcess) -> None:
    """Closes a process's stdin."""
    await _write(exchange, request, Input(), close=True)


async def send_signal(exchange: Exchange, request: SendSignal) -> None:
    """Signals a process and its descendants."""
    number = signal.Signals[request.signal.removeprefix("SIGNAL_")].value
    await exchange.call_inside("job.signal", {**request.process.model_dump(), "signal": number})


async def resize(exchange: Exchange, request: Update) -> None:
    """Resizes a process's terminal."""
    size = {"columns": request.pty.size.cols, "rows": request.pty.size.rows}
    await exchange.call_inside("job.resize", request.process.model_dump() | size)


PROCEDURES = {
    "/process.Process/Start": Procedure(Start, start, streams=True),
    "/process.Process/Connect": Procedure(OnProcess, reconnect, streams=True),
    "/process.Process/List": Procedure(Message, list_all),
    "/process.Process/SendInput": Procedure(SendInput, send_input),
    "/process.Process/StreamInput": Procedure(None, stream_input, streams=True),
    "/process.Process/CloseStdin": Procedure(OnProcess, close_stdin),
    "/process.Process/SendSignal": Procedure(SendSignal, send_signal),
    "/process.Process/Update": Procedure(Update, resize),
}
