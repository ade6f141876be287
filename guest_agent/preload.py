"""Decides whether a first cell may run in an interpreter that imported pandas before the snapshot.

It may only if it cannot tell: it would have imported pandas first itself, and would have got the same files.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from guest_agent.layout import READ_AT_START

WARM_UP = """
import io, pandas
table = pandas.read_csv(io.StringIO("name,amount\\na,1\\nb,2\\n"))
repr(table.groupby("name").amount.sum()), repr(table.describe()), table.to_html()
"""
_LOOKED_AT_BYTES = 2048
_READ_ON_IMPORT = (*READ_AT_START, "ARROW_", "PANDAS_", "NUMPY_", "NPY_", "NUMEXPR_", "MKL_")


def begins_by_importing_pandas(source: bytes) -> bool:
    """Tells whether a cell imports pandas before it does anything but import."""
    for line in source[:_LOOKED_AT_BYTES].splitlines():
        for statement in line.partition(b"#")[0].split(b";"):
            match statement.replace(b",", b" ").split():
                case [b"import", *modules]:
                    pass
                case [b"from", module, b"import", *_]:
                    modules = [module]
                case [] | [b"%matplotlib", b"inline"]:
                    modules = []
                case _:
                    # It could install a package, or set a variable that pandas reads.
                    return False
            if any(module.partition(b".")[0] == b"pandas" for module in modules):
                return True
    return False


class Imports:
    """Remembers what an interpreter has imported, and the state of the directories that it searched."""

    def __init__(self, modules: Iterable[str], directories: Iterable[str]) -> None:
        self._modules = set(modules)
        self._changed_at = {directory: _changed_at(directory) for directory in directories}

    def would_be_the_same(self, cwd: str, variables: Iterable[str]) -> bool:
        """Tells whether importing them now, in that directory and with those variables, changes nothing."""
        if any(name.startswith(_READ_ON_IMPORT) for name in variables):
            return False
        if any(_changed_at(directory) != then for directory, then in self._changed_at.items()):
            return False
        try:
            return self._modules.isdisjoint(name.removesuffix(".py") for name in os.listdir(cwd))
        except OSError:
            return False


def _changed_at(directory: str) -> int | None:
    with suppress(OSError):
        return os.stat(directory).st_mtime_ns
    return None
