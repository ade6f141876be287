"""Gives the cells' functions and classes to processes that multiprocessing starts without a fork.

Such a process runs a script again to get its definitions. Cells cannot be run again, so it gets their
definitions alone, with the variables that those use. As a script, this file is what puts them in place.
"""

from __future__ import annotations

import ast
import importlib
import linecache
import pickle
import runpy
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def adapt(spawn: Any, parse: Callable[[str, str], ast.Module]) -> None:
    """Changes what `multiprocessing.spawn` sends to a new process before its work."""
    plain = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data: dict[str, Any] = plain(name)
        data.pop("init_main_from_path", None)
        return {**data, "cells": _Main(data["sys_path"], parse)}

    spawn.get_preparation_data = get_preparation_data


class _Main:
    """Stands for the module `__main__`. Unpickling it fills that of the new process."""

    def __init__(self, path: list[str], parse: Callable[[str, str], ast.Module]) -> None:
        self._path = path
        self._parse = parse

    def __reduce__(self) -> tuple[Any, ...]:
        namespace = vars(sys.modules["__main__"])
        definitions = {node.name: (node, filename) for node, filename in self._live_definitions(namespace)}
        used = {
            part.id
            for node, _ in definitions.values()
            for part in ast.walk(node)
            if isinstance(part, ast.Name)
        }
        modules, variables = {}, {}
        for name in sorted((used & namespace.keys()) - definitions.keys()):
            if isinstance(value := namespace[name], types.ModuleType):
                package = value.__name__
                modules[name] = [
                    package,
                    *(other for other in sys.modules if other.startswith(f"{package}.")),
                ]
                continue
            # The work may not need one that cannot be sent. If it does, its NameError says which.
            with suppress(Exception):
                variables[name] = pickle.dumps(value)
        plan = (self._path, modules, variables, list(definitions.values()))
        return runpy.run_path, (__file__, {"PLAN": plan}, "__vmpool_spawned__")

    def _live_definitions(self, namespace: dict[str, Any]) -> Iterator[tuple[Any, str]]:
        for filename in [name for name in linecache.cache if name.startswith("<cell ")]:
            with suppress(SyntaxError):
                for node in _definitions_in(self._parse("".join(linecache.getlines(filename)), filename)):
                    if node.name in namespace and _may_have_made(node, filename, namespace[node.name]):
                        yield node, filename


def _definitions_in(node: ast.AST) -> Iterator[Any]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _DEFINITIONS):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _definitions_in(child)


def _may_have_made(node: Any, filename: str, value: Any) -> bool:
    """Tells a definition from another of the same name that was replaced, or never ran."""
    if node.decorator_list or not isinstance(value, types.FunctionType):
        return bool(node.decorator_list) or getattr(value, "__module__", None) == "__main__"
    return (value.__code__.co_filename, value.__code__.co_firstlineno) == (filename, node.lineno)


def _fill_main(
    path: list[str], modules: dict[str, list[str]], variables: dict[str, bytes], definitions: list[Any]
) -> None:
    sys.path[:] = path
    namespace = vars(sys.modules["__main__"])
    for name, (package, *submodules) in modules.items():
        with suppress(ImportError):
            namespace[name] = importlib.import_module(package)
        for submodule in submodules:
            with suppress(Exception):
                importlib.import_module(submodule)
    steps: list[Any] = [*variables, *definitions]
    # A variable may need a class, and a class a variable. So whatever fails is tried after the others.
    while steps:
        failed = []
        for step in steps:
            try:
                if isinstance(step, str):
                    namespace[step] = pickle.loads(variables[step])
                else:
                    exec(compile(ast.Module([step[0]], []), step[1], "exec", dont_inherit=True), namespace)
            except Exception:
                failed.append(step)
        steps = failed if len(failed) < len(steps) else []


if __name__ == "__vmpool_spawned__":
    _fill_main(*globals()["PLAN"])
