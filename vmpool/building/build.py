"""Runs `vmpool template build`, from a request to a template that has been seen to start."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from guest_agent.build_tools import BuildError
from vmpool.building import containerfile, oci, registries
from vmpool.building.containerfile import Instruction
from vmpool.building.context import Context
from vmpool.building.registries import Registries
from vmpool.building.stage_builder import Resources, StageBuilder, StepFailed
from vmpool.building.stages import Interpreter, Stage
from vmpool.building.steps import Copy, Run
from vmpool.config import Config
from vmpool.errors import BadRequest, FileError, HostError
from vmpool.images import rootfs
from vmpool.images.cache import Progress, content_key
from vmpool.images.store import ImageStore
from vmpool.images.templates import BUILT_IN, Template
from vmpool.runtimes.selection import choose_runtime
from vmpool.text import printable

_TEMPLATE_SCHEME = "template://"
_INSTALLERS = {
    "apt": 'apt-get update && apt-get install -y --no-install-recommends "$@" && apt-get clean',
    "pip": 'python3 -m pip install --no-cache-dir "$@"',
    "npm": 'npm install --global --cache=/tmp/npm-cache "$@" && rm -rf /tmp/npm-cache',
}


@dataclass(frozen=True)
class Request:
    """A request holds the options of one build. At most one of the first four is set."""

    base: str | None
    image: str | None
    archive: Path | None
    file: Path | None
    context: Path | None
    packages: dict[str, list[str]]
    arguments: dict[str, str]
    warm_up: Path | None
    start: str | None
    start_once: bool
    ready: str | None
    registries: Registries
    resources: Resources
    use_cache: bool


class Build:
    """A build fetches a base image, runs the steps that are not cached, and tries the result."""

    def __init__(self, config: Config, store: ImageStore, request: Request, progress: Progress) -> None:
        self._config = config
        self._store = store
        self._request = request
        self._progress = progress
        self._builder = StageBuilder(config, request.resources, store.scratch, progress)
        self._context = request.file and Context(request.context or request.file.parent, request.file)
        self._built: dict[str, Path] = {}

    def run(self, name: str) -> Template:
        """Builds the template, and returns it once a daemon has started with it. The caller saves it."""
        request = self._request
        warm_up = containerfile.read_text(request.warm_up) if request.warm_up else None
        stage = self._first_stage()
        self._add_packages(stage)
        built = self._finish(stage)
        source = (
            request.image
            or request.archive
            or request.file
            or f"{_TEMPLATE_SCHEME}{request.base or 'python'}"
        )
        image = self._store.own_copy(Path(built.image))
        template = replace(built, image=str(image), source=str(source))
        if request.start:
            template = replace(template, start=request.start, start_user=None, start_once=False, ready=None)
        if request.start_once:
            template = replace(template, start_once=True)
        if request.ready:
            template = replace(template, ready=request.ready)
        if warm_up is not None:
            template = replace(template, warm_up=warm_up)
        self._progress.say("trying it")
        self._install(template)
        with self._builder.open({name: template}):
            return template

    def _first_stage(self) -> Stage:
        request = self._request
        if request.file:
            instructions = containerfile.parse(containerfile.read_text(request.file), str(request.file))
            return Interpreter(request.arguments, self._fetch, self._finish).last_stage(instructions)
        if request.archive:
            location = oci.archive_location(request.archive, self._store.scratch)
            return Stage(self._convert(location, str(request.archive), request.registries))
        return Stage(self._fetch(request.image or f"{_TEMPLATE_SCHEME}{request.base or 'python'}"))

    def _add_packages(self, stage: Stage) -> None:
        for installer, names in self._request.packages.items():
            if option := next((name for name in names if name.startswith("-")), None):
                raise BadRequest(f"`{printable(option, 60)}` is not a package. Set options with --build-arg.")
            if names:
                argv = ["/bin/sh", "-c", _INSTALLERS[installer], installer, *names]
                step = Run(argv, self._request.arguments | stage.base.env, "root", "/")
                stage.steps.append((Instruction(f"--{installer}", installer, " ".join(names)), step))
        if self._request.packages.get("npm"):
            stage.base = replace(
                stage.base, env={"NODE_PATH": "/usr/local/lib/node_modules", **stage.base.env}
            )

    def _fetch(self, name: str) -> Template:
        if name == "scratch":
            image = self._store.cached(name) or self._store.add(
                name, lambda target, scratch: oci.from_layers([], target, scratch, self._progress)
            )
            return Template(str(image), user="root", workdir="/")
        if not name.startswith(_TEMPLATE_SCHEME):
            with self._request.registries.logged_in(name, self._store.scratch, self._progress) as access:
                # Always a registry, since a Containerfile must not name the host's files.
                return self._convert(registries.location(name), name, access)
        if (name := name.removeprefix(_TEMPLATE_SCHEME)) in BUILT_IN:
            rootfs.build_template(name, self._config.images.debian_mirror, self._progress)
        return self._store.templates.find(name)

    def _convert(self, location: str, name: str, access: Registries) -> Template:
        found = oci.inspect(location, name, access, self._store.scratch)
        image = self._store.cached(found.key)
        self._progress.say(f"{printable(name, 200)}: {'cached' if image else 'fetching'}")
        image = image or self._store.add(
            found.key, lambda target, scratch: oci.convert(found, access, target, scratch, self._progress)
        )
        return Template(str(image), **found.settings)

    def _finish(self, stage: Stage) -> Template:
        """Returns the template that a stage's steps lead to, from the cache if it is there."""
        if not stage.steps:
            return stage.base
        contents, inputs = {}, [stage.base.image]
        for index, (instruction, step) in enumerate(stage.steps):
            inputs.append(json.dumps([type(step).__name__, vars(step)], default=vars))
            if isinstance(step, Copy):
                contents[index] = self._store.scratch / f"{os.urandom(8).hex()}.tar"
                if not step.source:
                    inputs.append(self._pack_context(instruction, step, contents[index]))
        key = content_key(inputs)
        image = self._built.get(key)
        if not image and self._request.use_cache:
            image = self._store.cached(key)
        if image:
            self._progress.say(f"up to {stage.steps[-1][0].location}: cached")
        else:
            image = self._built[key] = self._store.add(
                key, lambda target, scratch: self._run_steps(stage, contents, target, scratch)
            )
        return replace(stage.base, image=str(image))

    def _pack_context(self, instruction: Instruction, step: Copy, target: Path) -> str:
        assert self._context
        try:
            return self._context.pack(step, target)
        except (BuildError, OSError) as error:
            raise instruction.error(error) from None

    def _run_steps(self, stage: Stage, contents: dict[int, Path], target: Path, scratch: Path) -> None:
        sources = (step.source.image for _, step in stage.steps if isinstance(step, Copy) and step.source)
        pools = {
            image: f"image-{index}" for index, image in enumerate(dict.fromkeys([stage.base.image, *sources]))
        }
        # Bare, so that no start command runs and each step names its own user and variables.
        templates = {name: Template(image, user="root", workdir="/") for image, name in pools.items()}
        self._install(templates["image-0"])
        with self._builder.open(templates) as client, client.create("image-0") as box:
            locations = list(dict.fromkeys(instruction.location for instruction, _ in stage.steps))
            for index, (instruction, step) in enumerate(stage.steps):
                if index == 0 or instruction is not stage.steps[index - 1][0]:
                    number = locations.index(instruction.location) + 1
                    self._progress.say(f"step {number} of {len(locations)}: {instruction}")
                try:
                    if isinstance(step, Copy) and step.source:
                        with client.create(pools[step.source.image], allow=[]) as other:
                            self._builder.export_tar(other, step.source, step.patterns, contents[index])
                    self._builder.run_step(box, step, contents.get(index))
                except (StepFailed, BadRequest, FileError) as error:
                    raise BadRequest(f"{instruction.location}, `{instruction}`: {error}") from None
            self._progress.say("reading the result")
            try:
                self._builder.export_tar(box, stage.base, None, scratch / "layer")
            except StepFailed as error:
                raise HostError(f"Cannot read the build's result: {error}") from None
        oci.from_layers([scratch / "layer"], target, scratch, self._progress)

    def _install(self, template: Template) -> None:
        """Installs the runtime and the agent if they are missing, as on a host that was never set up."""
        choice = choose_runtime(next(iter(self._config.pools.values())).runtime)
        try:
            choice.open(self._config, template.containers)
        except HostError:
            choice.install(self._config, self._progress, template.containers)
        if not rootfs.agent_image().path.exists():
            rootfs.build_agent(self._config.images.debian_mirror, self._progress)
