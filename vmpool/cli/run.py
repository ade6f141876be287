"""Defines the subcommands that run something, and pass on its output and exit status."""

import os
import sys
from contextlib import closing
from typing import Any, NoReturn, TypeVar

import click

from vmpool import limits
from vmpool.cli import common
from vmpool.client import admin_calls, calls, file_calls
from vmpool.client.blocking import Transport
from vmpool.client.call import Call
from vmpool.rpc.results import WorkResult

_INTERPRETERS = {"python": "python3", "javascript": "node", "bash": "bash"}
_TIMED_OUT = 124
_KEPT_BYTES = 1 << 20
_stdin_option = click.option("-i", "--stdin", "with_stdin", is_flag=True, help="Pass standard input on.")
_OWN_OPTIONS_FIRST = {"allow_interspersed_args": False}


R = TypeVar("R", bound=WorkResult)


def _send(transport: Transport, call: Call[R]) -> R:
    """Makes a call, and prints the notes that come with its result."""
    result = transport.send(call)
    for note in result["notes"]:
        common.complain(f"vmpool: {note}")
    return result


def _run_command(transport: Transport, with_stdin: bool, command: str, **parameters: Any) -> NoReturn:
    stdin = sys.stdin.buffer.read(limits.MAX_STDIN_BYTES + 1) if with_stdin else None
    call = admin_calls.stream_command(
        common.pass_on, command=os.fsencode(command), stdin=stdin, max_output_bytes=_KEPT_BYTES, **parameters
    )
    done = _send(transport, call)
    sys.exit(_TIMED_OUT if done["timed_out"] else done["exit_code"])


def _run_cell(transport: Transport, **parameters: Any) -> NoReturn:
    cell = _send(
        transport, admin_calls.stream_cell(common.pass_on, max_output_bytes=_KEPT_BYTES, **parameters)
    )
    if cell["value"] is not None:
        common.pass_on("stdout", f"{cell['value']}\n".encode())
    if error := cell["error"]:
        common.complain(error["traceback"])
        if error["kind"] == "exit" and not error["message"].lstrip("-").isdigit():
            common.complain(error["message"])
        elif error["kind"] not in ("exception", "exit"):
            common.complain(f"vmpool: {error['message']}")
    sys.exit(error["exit_code"] if error else 0)


@click.command(context_settings=_OWN_OPTIONS_FIRST)
@click.option("-c", "code", metavar="CODE", help="Run this as a cell, and print its last expression.")
@click.option(
    "-l", "--language", type=click.Choice(list(_INTERPRETERS)), help="By default, FILE's or python."
)
@common.pool_option
@common.env_option
@common.timeout_option
@_stdin_option
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.argument("arguments", nargs=-1)
@common.network_options
def run(
    code: str | None,
    language: str | None,
    pool: str | None,
    with_stdin: bool,
    file: str | None,
    arguments: tuple[str, ...],
    **options: Any,
) -> None:
    """Run code in a fresh sandbox: FILE as a script, or CODE or standard input (-) as a cell."""
    if (code is None) == (file is None):
        raise click.UsageError("Give either -c CODE, a FILE, or - for standard input.")
    if file in (None, "-") and (arguments or with_stdin):
        raise click.UsageError("Only a FILE can take arguments or standard input.")
    if file is not None:
        from vmpool.cli.scripts import language_of, read_script

        language = language or language_of(file)
        with click.open_file(file, "rb") as stream:
            code = read_script(stream, file, language)  # type: ignore[arg-type]
    assert code is not None
    claim = {"pool": pool, "allow": options.pop("allow"), "deny": options.pop("deny")}
    with closing(Transport(may_start=True)) as transport:
        if file is None or file == "-":
            _run_cell(transport, code=os.fsencode(code), language=language, **claim, **options)
        import shlex

        with common.own_sandbox(transport, **claim) as sandbox:
            path = f"./{os.path.basename(file)}"
            transport.send(file_calls.write_file(calls.SandboxAddress(sandbox), path, code))
            command = shlex.join([_INTERPRETERS[language or "python"], path, *arguments])
            _run_command(transport, with_stdin, command, sandbox=sandbox, **options)


@click.command("exec", context_settings=_OWN_OPTIONS_FIRST)
@click.option("--cwd", metavar="DIRECTORY", help="Start there.")
@common.user_option
@common.env_option
@common.timeout_option
@_stdin_option
@click.argument("sandbox", metavar="ID")
@click.argument("command", nargs=-1, required=True)
def execute(command: tuple[str, ...], with_stdin: bool, **options: Any) -> None:
    """Run a command in a sandbox. One argument is a shell line; several are a program and its arguments."""
    import shlex

    words = command[1:] if command[0] == "--" else command
    with closing(Transport(may_start=True)) as transport:
        _run_command(transport, with_stdin, words[0] if len(words) == 1 else shlex.join(words), **options)
