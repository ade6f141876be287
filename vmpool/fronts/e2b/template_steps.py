"""Translates the steps of an E2B template into a Containerfile's instructions, with E2B's defaults."""

import itertools
import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from guest_agent.layout import AGENT_DIR
from vmpool.errors import BadRequest
from vmpool.fronts.e2b.shapes import BuildStep
from vmpool.images.templates import Template
from vmpool.rpc.build_worker import GivenInstruction
from vmpool.text import printable

# The agent's directory has sudo, which steps must find even after they have set PATH.
_IN_BASH = f'PATH={AGENT_DIR}/bin:$PATH exec "$(command -v bash || echo /bin/sh)" -c "$0"'
_SHELL = json.dumps(["/bin/sh", "-c", _IN_BASH])
_GLOB = re.compile(r"[*?\[{]")


def translate(base: str, parent: Template | None, steps: list[BuildStep]) -> list[GivenInstruction]:
    """Returns the instructions for steps on a base, which is named as FROM names it.

    `parent` is the base if the tenant built it. Its user and its working directory then carry over.
    """
    translator = _Translator()
    found = [translator.plain("FROM", _literal(base)), translator.plain("SHELL", _SHELL)]
    if parent:
        translator.user, translator.follows_home = (
            parent.user,
            parent.workdir in (None, _home_of(parent.user)),
        )
        found += translator.switch_to(parent.user)
    else:
        found += translator.become("user")
    for number, step in enumerate(steps, 1):
        translator.location = f"Step {number}"
        found += translator.translate(step)
    return found


@dataclass
class _Translator:
    location: str = "The base"
    user: str = "root"
    follows_home: bool = True
    """Until a step names a working directory, that is the home of whoever acts."""

    def plain(self, keyword: str, text: str, **flags: str) -> GivenInstruction:
        return GivenInstruction(self.location, keyword, text, list(flags.items()))

    def switch_to(self, user: str) -> Iterator[GivenInstruction]:
        yield self.plain("USER", _literal(user))
        if self.follows_home:
            yield self.plain("WORKDIR", _literal(_home_of(user)))

    def become(self, user: str) -> Iterator[GivenInstruction]:
        """Changes the user for good. As on E2B, one that the image lacks is created."""
        if user != "root":
            name = shlex.quote(user)
            yield self.plain("USER", "root")
            yield self.plain("RUN", f"id {name} >/dev/null 2>&1 || useradd -m -s /bin/bash {name}")
        self.user = user
        yield from self.switch_to(user)

    def translate(self, step: BuildStep) -> Iterator[GivenInstruction]:
        match step.type.upper(), step.args:
            case "RUN", [command, *others]:
                yield from self._run(command, next(iter(others), "") or self.user)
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
                self.follows_home = False
                yield self.plain("WORKDIR", _literal(path))
            case "USER", [user, *_]:
                yield from self.become(user)
            case _:
                raise BadRequest(f"{self.location}: that is no valid `{printable(step.type, 40)}` step.")

    def _run(self, command: str, user: str) -> list[GivenInstruction]:
        # A test such as [ "$A" ] must not be read as a list in JSON.
        run = self.plain("RUN", f":; {command}" if command.lstrip().startswith("[") else command)
        return [run] if user == self.user else [*self.switch_to(user), run, *self.switch_to(self.user)]


def _home_of(user: str) -> str:
    return "/root" if user == "root" else f"/home/{user}"


def _quoted(text: str) -> str:
    """Quotes text as one word, in which variables are still expanded."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def _literal(text: str) -> str:
    return _quoted(text).replace("$", "\\$")
