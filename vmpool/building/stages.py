"""Works out what a Containerfile's instructions mean, before any of them runs."""

import csv
import dataclasses
import glob
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from guest_agent.file_modes import MODE
from vmpool.building import words
from vmpool.building.containerfile import Instruction
from vmpool.building.oci import ARCHITECTURE
from vmpool.building.steps import Copy, MakeDirectory, Mount, Run, Step, Unmount
from vmpool.errors import BadRequest
from vmpool.images.templates import Template

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_IGNORED = ("CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL")
_FLAGS = {"FROM": {"platform"}, "RUN": {"mount", "network"}, "COPY": {"from", "chown", "chmod", "link"}}
_FLAGS["ADD"] = _FLAGS["COPY"] - {"from"}
_PLATFORM = {"PLATFORM": f"linux/{ARCHITECTURE}", "OS": "linux", "ARCH": ARCHITECTURE}
_USE_ANOTHER_TOOL = "Build the image with another tool, and use --archive"


@dataclass
class Stage:
    """A stage is a base image and the steps to run on it: one FROM and what follows."""

    base: Template
    """Its user, directory and variables are those that the instructions so far have set."""
    steps: list[tuple[Instruction, Step]] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)
    """An ARG overrides an earlier ENV of the same name, but only during the build."""
    shell: list[str] = field(default_factory=lambda: ["/bin/sh", "-c"])

    @property
    def variables(self) -> dict[str, str]:
        return {"PATH": DEFAULT_PATH, **self.base.env, **self.arguments}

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
                else:
                    stage.steps += [(instruction, step) for step in self._interpret(instruction, stage)]
            except ValueError as error:
                raise instruction.error(error) from None
        if not stage:
            raise BadRequest("The Containerfile has no FROM. Begin it with one.")
        return stage

    def _image(self, name: str) -> Template:
        stage = self._stages.get(name.lower())
        return self._finish(stage) if stage else self._fetch(name)

    def _begin(self, instruction: Instruction) -> Stage:
        platform = words.expand(dict(instruction.flags).get("platform", ""), self._globals)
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
        if parent := self._stages.get(image.lower()):
            stage.arguments, stage.shell = dict(parent.arguments), parent.shell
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

    def _interpret(self, instruction: Instruction, stage: Stage) -> list[Step]:
        def change(**settings: object) -> None:
            stage.base = dataclasses.replace(stage.base, **settings)  # type: ignore[arg-type]

        match instruction.keyword:
            case "ENV":
                assigned = _assignments(instruction, stage.variables)
                change(env=stage.base.env | assigned)
                for name in assigned:
                    stage.arguments.pop(name, None)
            case "USER":
                change(user=words.expand(instruction.text, stage.variables, instruction.escape))
            case "SHELL":
                if not instruction.as_list:
                    raise ValueError('write it in JSON, such as ["/bin/bash", "-c"]')
                stage.shell = instruction.as_list
            case "WORKDIR":
                path = stage.resolve_path(words.expand(instruction.text, stage.variables, instruction.escape))
                change(workdir=path.rstrip("/") or "/")
                return [MakeDirectory(path, stage.base.user)]
            case "VOLUME":
                return [
                    MakeDirectory(posixpath.join("/", path), "0:0") for path in _paths(instruction, stage)
                ]
            case "RUN":
                return self._run(instruction, stage)
            case "COPY" | "ADD":
                return [self._copy(instruction, stage)]
        return []

    def _source(self, name: str | None, stage: Stage) -> Template | None:
        """Returns the image that `from` names, or None for the context."""
        if not name:
            return None
        if self._stages.get(name.lower()) is stage:
            raise ValueError("a stage cannot copy from itself")
        return self._image(name)

    def _run(self, instruction: Instruction, stage: Stage) -> list[Step]:
        network = words.expand(dict(instruction.flags).get("network", "default"), {})
        if network not in ("default", "none"):
            raise ValueError("--network must be default or none. A step reaches what --allow names")
        mounts: dict[str, list[Step]] = {}
        for options in _mounts(instruction, self._globals | stage.variables):
            # A cache only saves time, so a build is right without it.
            if options["type"] == "cache":
                continue
            target = stage.resolve_path(options.get("target") or "/").rstrip("/")
            if not target:
                raise ValueError("a mount needs a target, other than /")
            mounts[target] = [Mount(target, is_tmpfs=options["type"] == "tmpfs")]
            if options["type"] == "bind":
                source = self._source(options.get("from"), stage)
                mounts[target].append(Copy([glob.escape(options.get("source") or ".")], target, source))
        argv = instruction.as_list or [*stage.shell, _script(instruction)]
        base = stage.base
        return [
            # Sorted, so that a mount comes after the one that it lies in.
            *(step for target in sorted(mounts) for step in mounts[target]),
            Run(argv, base.env | stage.arguments, base.user, base.workdir, network != "none"),
            *(Unmount() for _ in mounts),
        ]

    def _copy(self, instruction: Instruction, stage: Stage) -> Copy:
        variables, escape, flags = stage.variables, instruction.escape, dict(instruction.flags)
        source = words.expand(flags.get("from", ""), self._globals | variables, escape)
        owner, mode = (words.expand(flags.get(name, ""), variables, escape) for name in ("chown", "chmod"))
        paths = _paths(instruction, stage)
        if len(paths) + len(instruction.documents) < 2 or not paths:
            raise ValueError("give what to copy, and where to")
        if any("://" in path or path.startswith("git@") for path in paths):
            raise ValueError("the host downloads nothing for a build; use RUN with curl or git")
        if mode and not MODE.fullmatch(mode):
            raise ValueError("give --chmod in octal or in symbols, such as 755 or u+x")
        documents = {}
        for document in instruction.documents:
            if document.is_literal:
                documents[document.name] = document.text
            else:
                documents[document.name] = words.expand_here_document(document.text, variables)
        return Copy(
            patterns=paths[:-1],
            documents=documents,
            destination=stage.resolve_path(paths[-1]),
            source=self._source(source, stage),
            owner=owner or None,
            mode=mode or None,
            opens_archives=instruction.keyword == "ADD",
        )


def _check_syntax(instruction: Instruction) -> None:
    """Rejects an unsupported instruction before anything is fetched, so that a typo costs no wait."""
    if instruction.keyword in _IGNORED:
        return
    if instruction.keyword not in ("ARG", "ENV", "SHELL", "USER", "VOLUME", "WORKDIR", *_FLAGS):
        raise instruction.error("vmpool does not know this instruction")
    if not instruction.text:
        raise instruction.error("it needs an argument")
    for name, _ in instruction.flags:
        if name not in _FLAGS.get(instruction.keyword, ()):
            raise instruction.error(f"vmpool does not support --{name}. {_USE_ANOTHER_TOOL}")


def _paths(instruction: Instruction, stage: Stage) -> list[str]:
    """Returns the arguments of an instruction that takes paths, without its here-documents."""
    if listed := instruction.as_list:
        return [words.expand_here_document(item, stage.variables) for item in listed]
    text = instruction.text
    for document in instruction.documents:
        text = text.replace(document.operator, "", 1)
    return words.split(text, stage.variables, instruction.escape)


def _mounts(instruction: Instruction, variables: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yields the options of each --mount, under their usual names."""
    usual = {"src": "source", "dst": "target", "destination": "target"}
    for value in (value for name, value in instruction.flags if name == "mount"):
        fields = next(csv.reader([words.expand(value, variables, instruction.escape)]))
        pairs = (field.partition("=") for field in fields)
        options = {usual.get(key.lower(), key.lower()): setting for key, _, setting in pairs}
        kind = options["type"] = options.get("type", "bind").lower()
        if kind not in ("bind", "cache", "tmpfs"):
            raise ValueError(f"vmpool does not support a --mount of type {kind}. {_USE_ANOTHER_TOOL}")
        yield options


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
    if len(documents) == 1 and instruction.text == documents[0].operator:
        first_line = documents[0].text.partition("\n")[0]
        if not first_line.startswith("#!"):
            return documents[0].text
        return (
            f"{first_line[2:]} /dev/fd/3 3<<'{documents[0].name}'\n{documents[0].text}{documents[0].name}\n"
        )
    return instruction.text + "".join(f"\n{document.text}{document.name}" for document in documents)
