"""Shows the client's methods as methods in the Python reference. mkdocs.yml loads this extension.

The reference is read from the source, where `run_code = _method(calls.run_code)` looks like an attribute.
"""

import ast
import inspect
import re
from typing import Any

import griffe


class ClientMethods(griffe.Extension):
    """Replaces each class attribute that is really a function with that function's description."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.module.path not in ("vmpool.client.blocking", "vmpool.client.awaitable"):
            return
        for name, method in vars(griffe.dynamic_import(cls.path)).items():
            if inspect.isfunction(method) and cls.members.get(name, cls).is_attribute:
                cls.set_member(name, _describe(method, cls, cls.members[name].lineno))


def _describe(method: Any, cls: griffe.Class, line: int | None) -> griffe.Function:
    # Without their modules, the types read as they do in the source.
    signature = re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Z])", "", str(inspect.signature(method)))
    signature = re.sub(r"<class '(\w+)'>", r"\1", signature)
    (definition,) = ast.parse(f"def method{signature}: ...").body
    assert isinstance(definition, ast.FunctionDef)
    function = griffe.Function(method.__name__, lineno=line, parent=cls)
    function.returns = griffe.safe_get_annotation(definition.returns, cls)
    for name, annotation, kind, default in griffe.get_parameters(definition.args):
        parameter = griffe.Parameter(name, kind=kind, annotation=griffe.safe_get_annotation(annotation, cls))
        if isinstance(default, ast.AST):
            parameter.default = ast.unparse(default)
        function.parameters.add(parameter)
    function.docstring = griffe.Docstring(method.__doc__, parent=function, parser="google")
    return function
