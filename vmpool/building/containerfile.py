"""Splits a Containerfile into instructions."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from vmpool.errors import BadRequest
from vmpool.text import printable

_DIRECTIVE = re.compile(r"#\s*(\w+)\s*=\s*(\S+)\s*")
_FLAG = re.compile(r"""--([a-z-]+)(?:=((?:"[^"]*"|'[^']*'|\S)*+))?\s+""")
# Quoted text and arithmetic, such as $((1 << n)), are matched only to be skipped.
_HERE_DOCUMENT = re.compile(
    r"""(?<!\S)\d*<<(-?)\s*(["']?)\\?([\w.-]+)\2|"(?:\\.|[^"\\])*"|'[^']*'|\(\([^()]*\)\)"""
)


@dataclass(frozen=True)
class HereDocument:
    """A here-document is text that follows an instruction. Variables are not expanded in a literal one."""

    name: str
    text: str
    is_literal: bool
    operator: str
    """As the instruction has it, such as `<<-"END"`."""


@dataclass(frozen=True)
class Instruction:
    """An instruction is one logical line of a Containerfile, with its flags and here-documents."""

    location: str
    keyword: str
    text: str
    flags: list[tuple[str, str]] = field(default_factory=list)
    documents: list[HereDocument] = field(default_factory=list)
    escape: str = "\\"

    def __str__(self) -> str:
        return printable(f"{self.keyword} {self.text}", 100)

    @property
    def as_list(self) -> list[str] | None:
        """Returns the arguments if they are a JSON list of strings, and otherwise None."""
        try:
            items = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        return items if isinstance(items, list) and all(isinstance(item, str) for item in items) else None

    def error(self, problem: object) -> BadRequest:
        """Returns an error that names this instruction and where it is."""
        return BadRequest(f"{self.location}, `{self}`: {printable(str(problem), 2000).rstrip('.')}.")


def parse(text: str, file_name: str) -> Iterator[Instruction]:
    """Yields a Containerfile's instructions. `file_name` is for error messages."""
    escape = "\\"
    for line in text.split("\n"):
        if not (directive := _DIRECTIVE.fullmatch(line)):
            break
        if directive[1].lower() == "escape" and directive[2] in ("\\", "`"):
            escape = directive[2]
    lines = enumerate(text.split("\n"), 1)
    significant = (
        (number, line) for number, line in lines if line.strip() and not line.lstrip().startswith("#")
    )
    for number, line in significant:
        while line.rstrip().endswith(escape):
            line = line.rstrip()[:-1] + next(significant, (0, ""))[1]
        keyword, rest = (*line.split(None, 1), "", "")[:2]
        flags = []
        while flag := _FLAG.match(rest):
            flags.append((flag[1], flag[2] or ""))
            rest = rest[flag.end() :]
        instruction = Instruction(
            f"{file_name}, line {number}", keyword.upper(), rest.strip(), flags, [], escape
        )
        if instruction.keyword in ("RUN", "COPY", "ADD") and instruction.as_list is None:
            for mark in _HERE_DOCUMENT.finditer(rest):
                if mark[3]:
                    instruction.documents.append(_read_here_document(instruction, mark, lines))
        yield instruction


def _read_here_document(
    instruction: Instruction, mark: re.Match[str], lines: Iterator[tuple[int, str]]
) -> HereDocument:
    body: list[str] = []
    for _, line in lines:
        line = line.lstrip("\t") if mark[1] else line
        if line == mark[3]:
            return HereDocument(mark[3], "".join(body), bool(mark[2]), mark[0])
        body.append(f"{line}\n")
    raise instruction.error(f"no line `{mark[3]}` ends its here-document")
