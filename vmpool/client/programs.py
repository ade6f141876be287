"""Defines a batch's programs and their results, and the call that runs one."""

from typing import Any

from vmpool import errors
from vmpool.client.call import Call
from vmpool.client.calls import Files, as_file_list
from vmpool.client.results import ProgramResult, with_usage
from vmpool.errors import BadRequest, VmpoolError


class Program:
    """A program is one entry of a batch. It runs as a script does, and ends with an exit status.

    Args:
        code: The script's text.
        language: `python`, `javascript` or `bash`.
        files: Files to put beside the script, by their relative paths.
        stdin: Its standard input, which is otherwise empty.
        env: Environment variables for this program only.
        timeout_s: When to stop it. Time in a queue, or waiting for a busy host's CPU, does not count.
        memory_mib: How much resident memory its processes may have. The default is all of its sandbox's.
    """

    def __init__(
        self,
        code: str | bytes,
        language: str = "python",
        files: Files | None = None,
        stdin: str | bytes | None = None,
        env: dict[str, str] | None = None,
        timeout_s: float | None = 10,
        memory_mib: int | None = None,
    ) -> None:
        self.code = code
        self.language = language
        self.files = files
        self.stdin = stdin
        self.env = env
        self.timeout_s = timeout_s
        self.memory_mib = memory_mib

    def __repr__(self) -> str:
        given = (f"{name}={value!r:.60}" for name, value in vars(self).items() if value is not None)
        return f"Program({', '.join(given)})"


def run_program(entry: object, **where: Any) -> Call[tuple[ProgramResult, bool]]:
    """Runs an entry of a batch. Beside the result, it gives whether the sandbox can take another."""
    program = Program(entry) if isinstance(entry, str | bytes) else entry
    if isinstance(program, BadRequest):
        # It stands in for an entry that its reader could not parse.
        raise program
    if not isinstance(program, Program):
        raise BadRequest(f"Bad program: it must be a string or a Program, not {type(program).__name__}.")
    parameters = {**vars(program), "files": as_file_list(program.files), **where}
    return Call("run_program", parameters, _parse)


def _parse(fields: dict[str, Any]) -> tuple[ProgramResult, bool]:
    failure = fields["failure"] and errors.from_wire(fields["failure"])
    return ProgramResult(with_usage({**fields, "failure": failure})), fields["reusable"]


def unjudged(failure: VmpoolError) -> ProgramResult:
    """Returns the result of a program that has no verdict."""
    nothing = {"stdout": "", "stderr": "", "exit_code": None, "usage": None}
    flags = dict.fromkeys(("truncated", "timed_out", "out_of_memory"), False)
    return ProgramResult({**nothing, **flags, "denied": [], "notes": [], "failure": failure})
