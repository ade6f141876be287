"""Sets up IPython's shell on the cells' namespace. It runs magics, and never a cell itself."""

from __future__ import annotations

import os
import sys
import tempfile
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from guest_agent.python_cell import magics
from guest_agent.python_cell.displays import Displays


class CellShell(InteractiveShell):  # type: ignore[misc]
    """Is IPython's shell, with no terminal and no event loop."""

    _failure: BaseException | None = None

    def enable_gui(self, gui: str | None = None) -> None:
        """Does nothing, since figures come back as displays."""

    def enable_matplotlib(self, gui: str | None = None) -> tuple[str, str]:
        """Does nothing either."""
        return "inline", "agg"

    def system(self, command: str) -> None:
        """Runs a `!command` inside a magic."""
        magics.run_script(self.var_expand(command, depth=1))

    def init_user_ns(self) -> None:
        """Fills the namespace, at the start and for `%reset`, without what suits only a terminal."""
        super().init_user_ns()
        for name in ("exit", "quit", "open"):
            self.user_ns.pop(name, None)
        self.user_ns.setdefault("__file__", os.path.abspath("cell.py"))

    def init_virtualenv(self) -> None:
        """Leaves the module path as it is."""

    def _showtraceback(self, kind: object, error: BaseException, lines: list[str]) -> None:
        self._failure = error

    def run_magic(self, magic: str, variables: dict[str, Any], local_variables: dict[str, Any]) -> Any:
        """Runs a magic. An error that IPython would only print, as in `%%capture` or `%run`, is raised."""
        self._failure = None
        call = compile(self.transform_cell(magic), "<magic>", "eval")
        value = eval(call, {**variables, "get_ipython": lambda: self}, local_variables)
        if self._failure:
            raise self._failure
        return value


def start(displays: Displays) -> None:
    """Makes the shell, and sends what it displays to the cell's displays."""

    class Publisher(DisplayPublisher):  # type: ignore[misc]
        def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
            displays.send(data)

        def clear_output(self, wait: bool = False) -> None:
            """Does nothing, since earlier output may have been sent already."""

    def as_bundle(value: object, include: Any = None, exclude: Any = None) -> tuple[Any, Any]:
        parts = displays.bundle_of(value).items()
        return {
            kind: data for kind, data in parts if kind in (include or [kind]) and kind not in (exclude or [])
        }, {}

    main = sys.modules["__main__"]
    variables = dict(vars(main))
    shell = CellShell.instance(
        config=Config({"HistoryManager": {"enabled": False}}),
        user_module=main,
        ipython_dir=tempfile.mkdtemp(prefix="ipython-"),
        display_pub_class=Publisher,
        colors="NoColor",
    )
    shell.display_formatter.format = as_bundle
    shell.set_hook(
        "show_in_pager", lambda _, data, **__: print(data["text/plain"] if isinstance(data, dict) else data)
    )
    # Names such as `In` and `_` may be the user's.
    vars(main).update(variables)
