"""Supports notebook syntax.

The commonest lines, such as `!command` and `%pip`, work without IPython, which is slow to import and which a
template may lack. IPython runs all the others.
"""

from __future__ import annotations

import ast
import os
import re
import sys
from contextlib import suppress
from typing import Any

RUNNER_NAME = "__vmpool_magic__"

_MAGIC_LINE = re.compile(
    r"(\s*(?:[\w.]+(?:\s*,\s*[\w.]+)*\s*=\s*)?)([!%]\s*\S.*|\?\??\S+\s*|[\w.*\[\]]+\?\??\s*)"
)
_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#.*)?\n)*(?=%%)")
_FIRST_INDENT = re.compile(r"^([ \t]*)[^\s#]", re.MULTILINE)
_PLACEHOLDER = r"(\{\{|\}\})|(?<!\$)\{([^{}]+)\}|\$(\$?[A-Za-z_]\w*)(?=(?:[^']*'[^']*')*[^']*$)"


def parse(source: str, filename: str) -> ast.Module:
    """Parses a cell with its magics. It rewrites only lines that Python rejects, and so never a string."""
    if before := _CELL_MAGIC.match(source):
        magic = source[before.end() :]
        return ast.parse("\n" * before[0].count("\n") + f"{RUNNER_NAME}({magic!r})", filename)
    lines = source.split("\n")
    while True:
        try:
            return ast.parse("\n".join(lines), filename)
        except SyntaxError as error:
            first = (error.lineno or 1) - 1
            match = _MAGIC_LINE.fullmatch(lines[first]) if first < len(lines) else None
            if not match:
                raise
        prefix, magic = match.groups()
        following = first + 1
        while magic.endswith("\\") and following < len(lines):
            magic = magic[:-1] + " " + lines[following]
            lines[following] = ""
            following += 1
        lines[first] = f"{prefix}{RUNNER_NAME}({magic!r}, capture={'=' in prefix})"


def dedented(source: str) -> str:
    """Takes the first statement's indentation off every line, as a cell from a triple-quoted string needs."""
    first = _FIRST_INDENT.search(source)
    return re.sub(f"(?m)^{first[1]}", "", source) if first and first[1] else source


def _fill(text: str, variables: dict[str, Any]) -> str:
    """Replaces `{expression}` and `$name` as IPython does. What means nothing in the cell is the shell's."""

    def replace(match: re.Match[str]) -> str:
        brace, expression, name = match.groups()
        if brace:
            return brace[0]
        if name:
            return name if name.startswith("$") else str(variables.get(name, match[0]))
        with suppress(Exception):
            code = ast.parse(expression.strip(), mode="eval")
            # Not `{1,2}`, nor awk's `{print}`.
            if expression in variables or not isinstance(code.body, (ast.Constant, ast.Name, ast.Tuple)):
                return str(eval(compile(code, "<magic>", "eval"), variables))
        with suppress(Exception):
            if ":" in expression or "!" in expression:
                return str(eval(f"f{match[0]!r}", variables))
        return match[0]

    return re.sub(_PLACEHOLDER, replace, text)


def run(magic: str, capture: bool = False) -> Any:
    """Runs one magic. With `capture`, it returns the lines that a command printed."""
    import shlex

    caller = sys._getframe(1)
    line, _, body = magic.partition("\n")
    name, rest = (*line.split(None, 1), "")[:2]
    if name in ("%%bash", "%%sh") and not rest:
        return run_script(body)
    if name == "%matplotlib":
        return None
    if name.startswith("!!") or not (name.startswith("!") or name in ("%pip", "%cd")):
        return shell(name).run_magic(magic, caller.f_globals, caller.f_locals)
    variables = {**caller.f_globals, **caller.f_locals}
    if name == "%cd":
        return _change_directory(" ".join(shlex.split(_fill(rest, variables))))
    script = f"{shlex.quote(sys.executable)} -m pip {rest}" if name == "%pip" else magic[1:]
    return run_script(_fill(script, variables), capture)


def _change_directory(path: str) -> None:
    before = os.environ.get("OLDPWD", ".")
    with suppress(FileNotFoundError):
        os.environ["OLDPWD"] = os.getcwd()
    os.chdir(before if path == "-" else os.path.expanduser(path or "~"))


def run_script(script: str, capture: bool = False) -> Any:
    """Runs a shell script. With `capture`, it returns the lines that it printed."""
    import subprocess

    from guest_agent import shell_scripts

    sys.stdout.flush()
    program = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    with shell_scripts.as_a_file(os.fsencode(script)) as file:
        command = os.fsencode(script)
        if not shell_scripts.may_be_an_argument(command, program):
            command = shell_scripts.reading_from(file.fileno(), program)
        # `%%capture` replaces the stream, and not its descriptor.
        is_piped = capture or sys.stdout is not sys.__stdout__
        stdout = subprocess.PIPE if is_piped else None
        done = subprocess.run([program, "-c", "--", command], stdout=stdout, pass_fds=[file.fileno()])
    text = done.stdout.decode(errors="replace") if is_piped else ""
    if not capture:
        print(text, end="")
    if done.returncode:
        print(f"[exit code {done.returncode}]", file=sys.stderr)
    if not capture:
        return None
    try:
        from IPython.utils.text import SList
    except ImportError:
        return text.splitlines()
    return SList(text.splitlines())


def shell(wanted_by: str = "get_ipython()") -> Any:
    """Returns IPython's shell. Importing the package sets that up."""
    try:
        import IPython
    except ImportError:
        raise ImportError(
            f"{wanted_by} needs IPython, which this sandbox lacks. "
            "These work without it: !COMMAND, %pip, %cd, %matplotlib, %%bash."
        ) from None
    return IPython.get_ipython()
