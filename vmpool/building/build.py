"""Runs a build, from a request to a template that has been seen to start."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from vmpool import limits
from vmpool.building import oci, registries
from vmpool.building.backend import Backend
from vmpool.building.containerfile import Instruction
from vmpool.building.context import Context
from vmpool.building.registries import Registries
from vmpool.building.stage_builder import StageBuilder
from vmpool.building.stages import Interpreter, Stage
from vmpool.building.step_runner import BuildProgress
from vmpool.building.steps import Run
from vmpool.errors import BadRequest
from vmpool.host.files import clone_file, file_identity
from vmpool.images.cache import content_key
from vmpool.images.templates import Template
from vmpool.text import printable

TEMPLATE_SCHEME = "template://"
_INSTALLERS = {
    "apt": 'apt-get update && apt-get install -y --no-install-recommends "$@" && apt-get clean',
    "pip": 'python3 -m pip install --no-cache-dir "$@"',
    "npm": 'npm install --global --cache=/tmp/npm-cache "$@" && rm -rf /tmp/npm-cache',
}


@dataclass(frozen=True)
class Request:
    """A request holds the options of one build."""

    source: str
    """What it starts from, as FROM would name it. With `archive` or `instructions`, this is only shown."""
    archive: Path | None = None
    instructions: Iterable[Instruction] | None = None
    context: Context | None = None
    packages: dict[str, list[str]] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    warm_up: str | None = None
    start: str | None = None
    start_once: bool = False
    ready: str | None = None
    use_cache: bool = True


class Build:
    """A build fetches a base image, runs the steps that are not cached, and tries the result."""

    def __init__(self, backend: Backend, request: Request, progress: BuildProgress) -> None:
        self._backend = backend
        self._request = request
        self._progress = progress
        self._builder = StageBuilder(backend, request.context, progress, request.use_cache)

    def run(self, name: str) -> Template:
        """Builds the template, and returns it once it has started. The caller saves it."""
        request = self._request
        stage = self._last_stage()
        self._add_packages(stage)
        built = self._builder.finish(stage)
        template = replace(built, image=str(self._own_copy(Path(built.image))), source=request.source)
        if request.start:
            template = replace(template, start=request.start, start_user=None, start_once=False, ready=None)
        if request.start_once:
            template = replace(template, start_once=True)
        if request.ready:
            template = replace(template, ready=request.ready)
        if request.warm_up is not None:
            template = replace(template, warm_up=request.warm_up)
        self._progress.say("trying it")
        self._backend.try_out(name, template)
        return template

    def _last_stage(self) -> Stage:
        request = self._request
        if request.instructions is not None:
            if len(instructions := list(request.instructions)) > limits.MAX_BUILD_STEPS:
                raise BadRequest(f"The build has more than {limits.MAX_BUILD_STEPS} instructions, the limit.")
            return Interpreter(request.arguments, self._fetch, self._builder.finish).last_stage(instructions)
        if request.archive:
            location = oci.archive_location(request.archive, self._backend.scratch)
            return Stage(self._convert(location, str(request.archive), Registries()))
        return Stage(self._fetch(request.source))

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
            image = self._backend.cached(name) or self._make(
                name, lambda target, scratch: oci.from_layers([], target, scratch, self._progress)
            )
            return Template.bare(str(image))
        if name.startswith(TEMPLATE_SCHEME):
            return self._backend.find_template(name.removeprefix(TEMPLATE_SCHEME))
        with self._backend.pulling(name) as access:
            # Always a registry, since a Containerfile must not name the host's files.
            return self._convert(registries.location(name), name, access)

    def _convert(self, location: str, name: str, access: Registries) -> Template:
        found = oci.inspect(location, name, access, self._backend.scratch)
        image = self._backend.cached(found.key)
        self._progress.say(f"{printable(name, 200)}: {'cached' if image else 'fetching'}")
        image = image or self._make(
            found.key, lambda target, scratch: oci.convert(found, access, target, scratch, self._progress)
        )
        return Template(str(image), **found.settings)

    def _own_copy(self, image: Path) -> Path:
        """Returns the image, or a copy of one that is somebody else's and may go at any time."""
        if self._backend.holds(image):
            return image
        key = content_key(["copy", str(image), file_identity(image)])
        return self._backend.cached(key) or self._make(key, lambda target, _: clone_file(image, target))

    def _make(self, key: str, make: Callable[[Path, Path], None]) -> Path:
        """Stores the image that `make(image, scratch)` writes, and returns its path."""
        with tempfile.TemporaryDirectory(dir=self._backend.scratch) as work:
            make(image := Path(work, "image"), Path(work))
            return self._backend.store(key, image)
