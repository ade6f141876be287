"""Turns a stage into an image. It runs only the instructions that come after the last cached one."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from guest_agent.build_tools import BuildError
from vmpool.building import oci
from vmpool.building.backend import Backend
from vmpool.building.containerfile import Instruction
from vmpool.building.context import Context
from vmpool.building.stages import Stage
from vmpool.building.step_runner import BuildProgress, StepFailed, StepRunner
from vmpool.building.steps import Copy, Run, Step
from vmpool.errors import BadRequest, FileError
from vmpool.images.cache import content_key
from vmpool.images.templates import Template


@dataclass(eq=False)
class _Work:
    """Holds what one instruction amounts to."""

    instruction: Instruction
    steps: list[Step]
    contents: dict[int, Path] = field(default_factory=dict)
    """The tar file for each step that copies, by its index."""
    key: str = ""
    """Covers the base image, and all inputs up to and including this instruction's."""

    @property
    def runs_a_command(self) -> bool:
        return any(isinstance(step, Run) for step in self.steps)

    def layer_key(self, parent: Path) -> str:
        """Includes the very file below, since a step that runs again may give another result."""
        return content_key(["layer", self.key, parent.name])


@dataclass
class StageBuilder:
    """A builder caches each stage's image, and a layer of changes after each RUN before the last step."""

    backend: Backend
    context: Context | None
    progress: BuildProgress
    uses_cache: bool
    _stored: dict[str, Path] = field(default_factory=dict)

    def finish(self, stage: Stage) -> Template:
        """Returns the template that a stage's steps lead to."""
        todo = self._plan(stage)
        total, image = len(todo), Path(stage.base.image)
        for index in reversed(range(total)):
            if cached := self._cached(todo[index].key):
                self.progress.say(f"up to {todo[index].instruction.location}: cached")
                image, todo = cached, todo[index + 1 :]
                break
        if todo:
            image = self._build(image, todo, total)
        return replace(stage.base, image=str(image))

    def _plan(self, stage: Stage) -> list[_Work]:
        planned, key = [], stage.base.image
        for _, group in itertools.groupby(stage.steps, lambda pair: id(pair[0])):
            pairs = list(group)
            work, inputs = _Work(pairs[0][0], [step for _, step in pairs]), [key]
            for index, step in enumerate(work.steps):
                inputs.append(json.dumps([type(step).__name__, vars(step)], default=vars))
                if isinstance(step, Copy):
                    work.contents[index] = self._new_file(".tar")
                    if not step.source:
                        inputs.append(self._pack_context(work.instruction, step, work.contents[index]))
            work.key = key = content_key(inputs)
            planned.append(work)
        return planned

    def _pack_context(self, instruction: Instruction, step: Copy, target: Path) -> str:
        assert self.context
        try:
            return self.context.pack(step, target)
        except (BuildError, OSError) as error:
            raise instruction.error(error) from None

    def _build(self, base: Path, todo: list[_Work], total: int) -> Path:
        key = todo[-1].key
        layers, todo = self._cached_layers(base, todo)
        self._pack_other_images(todo)
        with self._runner(str(base)) as runner:
            with _blaming("Cannot reuse the cached steps"):
                for layer in layers:
                    runner.apply_layer(layer)
            self._run(runner, todo, total, parent=layers[-1] if layers else base)
            self.progress.say("reading the result")
            with _blaming("Cannot read the build's result"):
                runner.export_all(files := self._new_file(".tar"))
        oci.from_layers([files], image := self._new_file(".erofs"), self.backend.scratch, self.progress)
        return self._store(key, image)

    def _cached_layers(self, base: Path, todo: list[_Work]) -> tuple[list[Path], list[_Work]]:
        """Returns the layers that lead on from an image, and the instructions that are then left."""
        layers: list[Path] = []
        done = 0
        for number, work in enumerate(todo, 1):
            if work.runs_a_command:
                if not (layer := self._cached(work.layer_key(layers[-1] if layers else base))):
                    break
                layers, done = [*layers, layer], number
        if done:
            self.progress.say(f"up to {todo[done - 1].instruction.location}: cached")
        return layers, todo[done:]

    def _pack_other_images(self, todo: list[_Work]) -> None:
        """Reads what is copied from other images. Doing that first, a build never holds two sandboxes."""
        by_image: dict[str, list[tuple[Instruction, Copy, Path]]] = {}
        for work in todo:
            for index, step in enumerate(work.steps):
                if isinstance(step, Copy) and step.source:
                    copy = (work.instruction, step, work.contents[index])
                    by_image.setdefault(step.source.image, []).append(copy)
        for image, copies in by_image.items():
            with self._runner(image) as runner:
                for instruction, step, target in copies:
                    with _blaming(f"{instruction.location}, `{instruction}`"):
                        runner.pack(step.patterns, target)

    def _run(self, runner: StepRunner, todo: list[_Work], total: int, parent: Path) -> None:
        # The stage's image stands for the last one.
        layered = [work for work in todo[:-1] if work.runs_a_command]
        if layered:
            with _blaming("Cannot list the image's files"):
                runner.begin_layers()
        for number, work in enumerate(todo, total - len(todo) + 1):
            self.progress.say(f"step {number} of {total}: {work.instruction}")
            with _blaming(f"{work.instruction.location}, `{work.instruction}`"):
                for index, step in enumerate(work.steps):
                    runner.run_step(step, work.contents.get(index))
                if work in layered:
                    runner.export_layer(layer := self._new_file(".tar"))
                    parent = self._store(work.layer_key(parent), layer)

    @contextmanager
    def _runner(self, image: str) -> Iterator[StepRunner]:
        with self.backend.sandbox(image) as box:
            yield StepRunner(box, image, self.backend.step_timeout_s, self.progress)

    def _cached(self, key: str) -> Path | None:
        # Even without the cache, a stage that two others need is built once.
        return self._stored.get(key) or (self.backend.cached(key) if self.uses_cache else None)

    def _store(self, key: str, file: Path) -> Path:
        self._stored[key] = self.backend.store(key, file)
        return self._stored[key]

    def _new_file(self, suffix: str) -> Path:
        return self.backend.scratch / f"{os.urandom(8).hex()}{suffix}"


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except (StepFailed, BadRequest, FileError) as error:
        raise BadRequest(f"{subject}: {error}") from None
