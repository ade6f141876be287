"""Works out what a Containerfile's instructions mean, before any of them runs."""

import dataclasses
import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from vmpool.building import words
from vmpool.building.containerfile import Instruction
from vmpool.building.oci import ARCHITECTURE
from vmpool.errors import BadRequest
from vmpool.images.templates import Template

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_IGNORED = (
    "CMD",
    "ENTRYPOINT",
    "EXPOSE",
    "HEALTHCHECK",
    "LABEL",
    "MAINTAINER",
    "STOPSIGNAL",
    "VOLUME",
)
_FLAGS = {"FROM": {"platform"}, "RUN": {"mount"}, "COPY": {"from", "chown", "chmod", "link"}}
_FLAGS["ADD"] = _FLAGS["COPY"] - {"from"}
_PLATFORM = {"PLATFORM": f"linux/{ARCHITECTURE}", "OS": "linux", "ARCH": ARCHITECTURE}


@dataclass(frozen=True)
class Run:
    """This step runs a command, for RUN."""

    argv: list[str]
    env: dict[str, str]
    user: str
    workdir: str | None


@dataclass(frozen=True)
class MakeDirectory:
    """This step creates a directory, for WORKDIR."""

    path: str
    owner: str


@dataclass(frozen=True)
class Copy:
    """This step copies files from the context or from another image, for COPY and ADD."""

    patterns: list[str]
    documents: dict[str, str]
    destination: str
    source: Template | None
    """None stands for the context."""
    owner: str | None
    mode: int | None
    opens_archives: bool


Step = Run | MakeDirectory | Copy


@dataclass
class Stage:
    """A stage is a base image and the steps to run on it: one FROM and what follows."""

    base: Template
    """Its user, directory and variables are those that the instructions so far have set."""
    steps: list[tuple[Instruction, Step]] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)
    shell: list[str] = field(default_factory=lambda: ["/bin/sh", "-c"])

    @property
    def variables(self) -> dict[str, str]:
        return {"PATH": DEFAULT_PATH, **self.arguments, **self.base.env}

    def resolve_path(self, path: str) -> str:
        """Returns a path relative to the working directory as an absolute one. A final slash is kept."""
        whole = posixpath.normpath(posixpath.join(self.base.workdir or "/", path))
        return whole.rstrip("/") + "/" if path.endswith(("/", "/.")) or path == "." else whole


class Interpreter:
    """An interpreter turns instructions into stages.

    `given` holds the build arguments. `fetch` returns the image of a name. `finish` runs the steps of a stage
    that another needs.
    """

    def __init__(
        self, given: Mapping[str, str], fetch: Callable[[str], Template], finish: Callable[[Stage], Template]
    ) -> None:
        self._given = given
        self._fetch = fetch
        self._finish = finish
        self._globals = {
            side + key: value for side in ("TARGET", "BUILD") for key, value in _PLATFORM.items()
        }
        self._stages: dict[str, Stage] = {}
        self._count = 0

    def last_stage(self, instructions: Iterable[Instruction]) -> Stage:
        """Interprets all instructions, and returns the last stage, whose steps have not run."""
        instructions, stage = list(instructions), None
        for instruction in instructions:
            _check_syntax(instruction)
        for instruction in instructions:
            try:
                if instruction.keyword == "FROM":
                    stage = self._begin(instruction)
                elif instruction.keyword == "ARG":
                    self._declare(instruction, stage)
                elif not stage:
                    raise ValueError("FROM must come first")
                elif step := self._interpret(instruction, stage):
                    stage.steps.append((instruction, step))
            except ValueError as error:
                raise instruction.error(error) from None
        if not stage:
            raise BadRequest("The Containerfile has no FROM. Begin it with one.")
        return stage

    def _image(self, name: str) -> Template:
        stage = self._stages.get(name.lower())
        return self._finish(stage) if stage else self._fetch(name)

    def _begin(self, instruction: Instruction) -> Stage:
        platform = words.expand(instruction.flags.get("platform", ""), self._globals)
        if platform and not platform.startswith(_PLATFORM["PLATFORM"]):
            raise ValueError(f"this host can run only {_PLATFORM['PLATFORM']}")
        match words.split(instruction.text, self._globals, instruction.escape):
            case [image]:
                names = []
            case [image, word, name] if word.upper() == "AS":
                names = [name.lower()]
            case _:
                raise ValueError("write FROM IMAGE, or FROM IMAGE AS NAME")
        stage = Stage(self._image(image))
        self._stages |= dict.fromkeys([str(self._count), *names], stage)
        self._count += 1
        return stage

    def _declare(self, instruction: Instruction, stage: Stage | None) -> None:
        variables = stage.variables if stage else self._globals
        declared = stage.arguments if stage else self._globals
        for word in words.split(instruction.text, variables, instruction.escape):
            name, has_default, default = word.partition("=")
            value = self._given.get(name, default if has_default else self._globals.get(name))
            if value is not None:
                declared[name] = value

    def _interpret(self, instruction: Instruction, stage: Stage) -> Step | None:
        def change(**settings: object) -> None:
            stage.base = dataclasses.replace(stage.base, **settings)  # type: ignore[arg-type]

        match instruction.keyword:
            case "ENV":
                change(env=stage.base.env | _assignments(instruction, stage.variables))
            case "USER":
                change(user=words.expand(instruction.text, stage.variables, instruction.escape))
            case "SHELL":
                if not instruction.as_list:
                    raise ValueError('write it in JSON, such as ["/bin/bash", "-c"]')
                stage.shell = instruction.as_list
            case "WORKDIR":
                path = stage.resolve_path(words.expand(instruction.text, stage.variables, instruction.escape))
                change(workdir=path.rstrip("/") or "/")
                return MakeDirectory(path, stage.base.user)
            case "RUN":
                argv = instruction.as_list or [*stage.shell, _script(instruction)]
                return Run(argv, stage.arguments | stage.base.env, stage.base.user, stage.base.workdir)
            case "COPY" | "ADD":
                return self._copy(instruction, stage)
        return None

    def _copy(self, instruction: Instruction, stage: Stage) -> Copy:
        variables, escape = stage.variables, instruction.escape
        flags = {
            name: words.expand(value, variables | self._globals, escape)
            for name, value in instruction.flags.items()
        }
        if listed := instruction.as_list:
            paths = [words.expand_here_document(item, variables) for item in listed]
        else:
            paths = words.split(instruction.text, variables, escape)
        if len(paths) < 2:
            raise ValueError("give what to copy, and where to")
        if any("://" in path or path.startswith("git@") for path in paths):
            raise ValueError("the host downloads nothing for a build; use RUN with curl or git")
        if "chmod" in flags and not (flags["chmod"] and set(flags["chmod"]) <= set("01234567")):
            raise ValueError("give --chmod in octal, such as 755")
        if "from" in flags and self._stages.get(flags["from"].lower()) is stage:
            raise ValueError("a stage cannot copy from itself")
        documents = {}
        for document in instruction.documents:
            if document.is_literal:
                documents[document.name] = document.text
            else:
                documents[document.name] = words.expand_here_document(document.text, variables)
        return Copy(
            patterns=[path for path in paths[:-1] if not path.startswith("<<")],
            documents=documents,
            destination=stage.resolve_path(paths[-1]),
            source=self._image(flags["from"]) if "from" in flags else None,
            owner=flags.get("chown"),
            mode=int(flags["chmod"], 8) if "chmod" in flags else None,
            opens_archives=instruction.keyword == "ADD",
        )


def _check_syntax(instruction: Instruction) -> None:
    """Rejects an unsupported instruction before anything is fetched, so that a typo costs no wait."""
    if instruction.keyword in _IGNORED:
        return
    if instruction.keyword not in ("ARG", "ENV", "SHELL", "USER", "WORKDIR", *_FLAGS):
        raise instruction.error("vmpool does not know this instruction")
    if not instruction.text:
        raise instruction.error("it needs an argument")
    for name, value in instruction.flags.items():
        # A cache only saves time, so a build is right without it.
        if name not in _FLAGS.get(instruction.keyword, ()) or (name == "mount" and "type=cache" not in value):
            raise instruction.error(
                f"vmpool does not support this --{name}. Build the image with another tool, and use --archive"
            )


def _assignments(instruction: Instruction, variables: dict[str, str]) -> dict[str, str]:
    name, rest = (*instruction.text.split(None, 1), "")[:2]
    if "=" not in name and rest:
        return {name: words.expand(rest, variables, instruction.escape)}
    pairs = [word.partition("=") for word in words.split(instruction.text, variables, instruction.escape)]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("write NAME=VALUE")
    return {name: value for name, _, value in pairs}


def _script(instruction: Instruction) -> str:
    documents = instruction.documents
    if len(documents) == 1 and instruction.text.lstrip("<-").strip("'\"") == documents[0].name:
        first_line = documents[0].text.partition("\n")[0]
        if not first_line.startswith("#!"):
            return documents[0].text
        return (
            f"{first_line[2:]} /dev/fd/3 3<<'{documents[0].name}'\n{documents[0].text}{documents[0].name}\n"
        )
    return instruction.text + "".join(f"\n{document.text}{document.name}" for document in documents)
