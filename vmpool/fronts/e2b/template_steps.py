"""Translates the steps of an E2B template into a Containerfile's instructions, with E2B's defaults."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from vmpool.errors import BadRequest
from vmpool.fronts.e2b.shapes import BuildStep
from vmpool.rpc.build_worker import GivenInstruction
from vmpool.text import printable

_USER, _HOME = "user", "/home/user"
_ADD_USER = (
    'id "$0" >/dev/null 2>&1 && exit; '
    'if command -v useradd >/dev/null; then useradd -m -s /bin/bash "$0"; else adduser -D "$0"; fi'
)
_IN_BASH = 'exec "$(command -v bash || echo /bin/sh)" -c "$0"'
_GLOB = re.compile(r"[*?\[{]")


def translate(base: str, steps: list[BuildStep]) -> list[GivenInstruction]:
    """Returns the instructions for steps on a base, which is named as FROM names it."""
    translator = _Translator()
    found = [translator.plain("FROM", _literal(base)), *translator.become(_USER)]
    found.append(translator.plain("WORKDIR", _HOME))
    for number, step in enumerate(steps, 1):
        translator.location = f"Step {number}"
        found += translator.translate(step)
    return found


@dataclass
class _Translator:
    location: str = "The base"
    user: str = "root"

    def plain(self, keyword: str, text: str, **flags: str) -> GivenInstruction:
        return GivenInstruction(self.location, keyword, text, list(flags.items()))

    def become(self, user: str) -> Iterator[GivenInstruction]:
        """Changes the user. As on E2B, one that the image lacks is created."""
        if user != "root":
            yield from self._as("root", self.plain("RUN", json.dumps(["/bin/sh", "-c", _ADD_USER, user])))
        self.user = user
        yield self.plain("USER", _literal(user))

    def translate(self, step: BuildStep) -> Iterator[GivenInstruction]:
        match step.type.upper(), step.args:
            case "RUN", [command, *others]:
                run = self.plain("RUN", json.dumps(["/bin/sh", "-c", _IN_BASH, command]))
                yield from self._as(next(iter(others), "") or self.user, run)
            case "COPY", [source, destination, *options] if step.filesHash:
                owner, mode, *_ = (*options, "", "")
                # The SDK has matched any pattern. What comes before that is copied with its tree.
                fixed = itertools.takewhile(lambda part: not _GLOB.search(part), source.split("/"))
                paths = ("/".join([step.filesHash, *fixed]), destination)
                text = json.dumps([path.replace("$", "\\$") for path in paths])
                yield self.plain("COPY", text, chown=_literal(owner or self.user), chmod=_literal(mode))
            case "ENV", [_, _, *_] if len(step.args) % 2 == 0:
                pairs = zip(step.args[::2], step.args[1::2], strict=True)
                yield self.plain(
                    "ENV", " ".join(f"{_literal(name)}={_quoted(value)}" for name, value in pairs)
                )
            case "WORKDIR", [path]:
                yield self.plain("WORKDIR", _literal(path))
            case "USER", [user, *_]:
                yield from self.become(user)
            case _:
                raise BadRequest(f"{self.location}: that is no valid `{printable(step.type, 40)}` step.")

    def _as(self, user: str, instruction: GivenInstruction) -> Iterator[GivenInstruction]:
        yield self.plain("USER", _literal(user))
        yield instruction
        yield self.plain("USER", _literal(self.user))


def _quoted(text: str) -> str:
    """Quotes text as one word, in which variables are still expanded."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def _literal(text: str) -> str:
    return _quoted(text).replace("$", "\\$")
