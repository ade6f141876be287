"""Supports notebook syntax: `!command`, `%pip` and a few more."""

from __future__ import annotations

import ast
import os
import re
import sys

RUNNER_NAME = "__vmpool_magic__"

_MAGIC_LINE = re.compile(r"(\s*(?:[\w.]+\s*=\s*)?)([!%]\s*\S.*)")
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w.]*)\}")
_SUPPORTED = ("%pip", "%cd", "%matplotlib", "%%bash", "%%sh")
_ALTERNATIVES = {
    "time": "time.perf_counter()",
    "timeit": "the timeit module",
    "env": "os.environ",
    "run": "!python FILE",
    "writefile": "open(PATH, 'w')",
    "conda": "%pip",
    "capture": "contextlib.redirect_stdout",
    "load_ext": "a plain import",
    "autoreload": "importlib.reload",
}


def parse(source: str, filename: str) -> ast.Module:
    """Parses a cell with its magics. It rewrites only lines that Python rejects, and so never a string."""
    if source.lstrip().startswith("%%"):
        _check(source.lstrip(), filename, source.count("\n", 0, source.index("%%")) + 1)
        return ast.parse(f"{RUNNER_NAME}({source.lstrip()!r})", filename)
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
            magic += "\n" + lines[following]
            lines[following] = ""
            following += 1
        _check(magic, filename, first + 1)
        lines[first] = f"{prefix}{RUNNER_NAME}({magic!r}, capture={'=' in prefix})"


def _check(magic: str, filename: str, line_number: int) -> None:
    name = magic.split()[0]
    if name.startswith("%") and name not in _SUPPORTED:
        instead = _ALTERNATIVES.get(name.lstrip("%"), "plain Python, or !COMMAND for the shell")
        message = f"{name} is not supported. Use {instead}. These work: !COMMAND, {', '.join(_SUPPORTED)}."
        raise SyntaxError(message, (filename, line_number, 1, magic.partition("\n")[0]))


def _fill(text: str, variables: dict[str, object]) -> str:
    """Replaces {name} where the cell has such a variable. Other braces are the shell's."""

    def replace(match: re.Match[str]) -> str:
        return str(eval(match[1], variables)) if match[1].partition(".")[0] in variables else match[0]

    return _PLACEHOLDER.sub(replace, text)


def run(magic: str, capture: bool = False) -> list[str] | None:
    """Runs one magic. With `capture`, it returns the lines that a command printed."""
    import shlex
    import subprocess

    if magic.startswith("%%"):
        script = magic.partition("\n")[2]
    else:
        caller = sys._getframe(1)
        magic = _fill(magic, {**caller.f_globals, **caller.f_locals})
        name, rest = (*magic.split(None, 1), "")[:2]
        if name == "%cd":
            os.chdir(os.path.expanduser(" ".join(shlex.split(rest)) or "~"))
        if name in ("%cd", "%matplotlib"):
            return None
        script = f"{shlex.quote(sys.executable)} -m pip {rest}" if name == "%pip" else magic[1:]
    sys.stdout.flush()
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    done = subprocess.run([shell, "-c", "--", script], stdout=subprocess.PIPE if capture else None)
    if done.returncode:
        print(f"[exit code {done.returncode}]", file=sys.stderr)
    return done.stdout.decode(errors="replace").splitlines() if capture else None
