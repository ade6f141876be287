"""Adapts libraries when a cell imports them, finds new packages, and notices modules that have changed."""

from __future__ import annotations

import os
import site
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from time import time_ns
from typing import Any

Adapters = dict[str, Callable[[Any], None]]

_NOT_THE_USERS = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))
_MAX_WATCHED = 200


class _Adapting:
    """Runs a module's adapter after its import. It comes first among the finders."""

    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters
        self.imported_at: dict[str, int] = {}
        """By name, when each module was last looked for, in nanoseconds."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        self.imported_at[name] = time_ns()
        spec = PathFinder.find_spec(name, path) if name in self._adapters else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_adapt(module: Any) -> None:
                load(module)
                # A user's own file of that name, or a library that has changed, must still import.
                with suppress(Exception):
                    self._adapters[name](module)

            spec.loader.exec_module = load_and_adapt  # type: ignore[method-assign]
        return spec


class ImportHooks:
    """Retries a failed import with fresh caches. It is the last finder, so other imports pay nothing."""

    def __init__(self, adapters: Adapters) -> None:
        self._refreshed = False
        self._site_state = _site_state()
        self._first_finder = _Adapting(adapters)
        self._versions: dict[str, tuple[str, int]] = {}
        """By name, the file of each of the user's own modules, and its time when it was imported."""
        sys.meta_path.insert(0, self._first_finder)
        sys.meta_path.append(self)

    def begin_cell(self) -> None:
        """Allows one more refresh of the caches."""
        self._refreshed = False

    def newly_stale_modules(self) -> list[str]:
        """Ends a cell, and names the user's modules whose files have changed since they were imported."""
        while self._first_finder.imported_at:
            name, imported_at = self._first_finder.imported_at.popitem()
            # A lazy module would load itself if it were asked in the usual way.
            with suppress(Exception):
                file = object.__getattribute__(sys.modules[name], "__file__")
                if (
                    not (file.startswith(_NOT_THE_USERS) or "-packages/" in file)
                    and len(self._versions) < _MAX_WATCHED
                ):
                    self._versions[name] = file, min(imported_at, _changed_at(file))
        stale = [name for name, (file, then) in self._versions.items() if _changed_at(file) > then]
        for name in stale:
            del self._versions[name]
        return [name for name in stale if name in sys.modules]

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Looks again for a module, once in each cell and whenever the site directories have changed."""
        state = _site_state()
        if self._refreshed and state == self._site_state:
            return None
        self._refreshed = True
        # Directory listings are cached by a time stamp that may be too coarse to show a new file.
        sys.path_importer_cache.clear()
        changed, self._site_state = state.items() - self._site_state.items(), state
        for directory, _ in changed:
            site.addsitedir(directory)
        return PathFinder.find_spec(name, path)


def describe_imports() -> dict[str, list[str]]:
    """Names the top-level modules that are loaded, and the directories that packages are installed in."""
    directories = {*filter(None, sys.path), *site.getsitepackages(), site.getusersitepackages()}
    return {"modules": [name for name in sys.modules if "." not in name], "directories": list(directories)}


def _site_state() -> dict[str, int]:
    directories = (site.getusersitepackages(), site.getsitepackages()[0])
    return {path: os.stat(path).st_mtime_ns for path in directories if os.path.isdir(path)}


def _changed_at(file: str) -> int:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return 0
