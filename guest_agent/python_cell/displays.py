"""Makes rich results from the `_repr_*_` conventions, `display`, and figures."""

from __future__ import annotations

import functools
import io
import json
import sys
from contextlib import suppress
from typing import Any

from guest_agent.layout import JSON_PART, LAST_PART
from guest_agent.python_cell.channel import Channel
from guest_agent.python_cell.imports import Adapters
from guest_agent.python_cell.standard_streams import StandardStreams

_METHODS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_latex_": "text/latex",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
    "_repr_pdf_": "application/pdf",
    "_repr_json_": "application/json",
    "_repr_javascript_": "application/javascript",
}
_RASTER = ("image/png", "image/jpeg")
_PLAIN_TYPES = frozenset((int, float, bool, str, bytes, list, tuple, dict, set))
_MAX_BYTES = 32 << 20
_SMALLEST_IMAGE_BYTES = 20_000


class Displays:
    """Renders a cell's displays, and sends them to the agent."""

    def __init__(self, channel: Channel, streams: StandardStreams) -> None:
        self._channel = channel
        self._streams = streams
        self.begin_cell(None, False)

    def adapters(self) -> Adapters:
        """Returns, by module, what adapts a library once it is imported."""
        return {
            "matplotlib.pyplot": self._adapt_pyplot,
            "pandas": _adapt_pandas,
            "tqdm.notebook": _adapt_progress_bars,
            "PIL.Image": self._adapt_images,
            "matplotlib.font_manager": _adapt_fonts,
            "plotly.io._renderers": self._adapt_plotly,
        }

    def begin_cell(self, image_bytes: int | None, extracts: bool) -> None:
        """Resets the displays for a new cell, with its budget for images."""
        self._extracts = extracts
        self._count = 0
        self._image_bytes = image_bytes
        self._drawn: list[Any] = []

    def end_cell(self, draw: bool) -> None:
        """Closes matplotlib's figures. With `draw`, it first shows those that were not shown."""
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            try:
                if draw:
                    self._show_figures()
            finally:
                pyplot.close("all")
        self._drawn = []

    def display(self, *values: object, **options: object) -> Any:
        """Adds each value to the cell's displays. It takes the options of IPython's `display`."""
        if options.keys() - {"raw"} or "IPython" in sys.modules:
            from IPython.display import display

            return display(*values, **options)
        for value in values:
            self.send(value if options.get("raw") and isinstance(value, dict) else self.bundle_of(value))
        return None

    def bundle_of(self, value: object) -> dict[str, Any]:
        """Returns a value's forms by MIME type. One that displays itself has none."""
        if _displays_itself(value):
            return {}
        bundle = self._rich(value)
        return {"text/plain": bundle.get("text/plain") or repr(value), **bundle}

    def show_value(self, value: object) -> str | None:
        """Returns the text of a cell's value, and sends its rich forms if it has any."""
        if type(value) in _PLAIN_TYPES and not (self._extracts and type(value) in (list, dict)):
            return repr(value)
        if _displays_itself(value):
            return None
        rich = {} if self._was_drawn(value) else self._rich(value)
        text = str(rich["text/plain"]) if _is_plotly(value) and rich else repr(value)
        if rich:
            self.send({"text/plain": text, **rich}, b"value")
        return text

    def send_json(self, value: object) -> None:
        """Sends a cell's value as data, or raises TypeError."""
        from guest_agent.python_cell.values import as_json

        self.send({JSON_PART: as_json(value)})

    def _was_drawn(self, value: object) -> bool:
        return any(value is figure for figure in self._drawn)

    def _rich(self, value: Any) -> dict[str, Any]:
        bundle = self._rendered(value)
        if self._extracts:
            from guest_agent.python_cell.extracts import extracts_of

            if (extracts := extracts_of(value)) is None:
                self._channel.queue({"type": "data_dropped"})
            return {**(extracts or {}), **bundle}
        return bundle

    def _rendered(self, value: Any) -> dict[str, Any]:
        figures = sys.modules.get("matplotlib.figure")
        if figures and isinstance(value, figures.Figure):
            self._drawn.append(value)
            png = io.BytesIO()
            value.savefig(png, format="png", bbox_inches="tight")
            return {"image/png": png.getvalue()}
        if _is_plotly(value):
            from guest_agent.python_cell.plotly_figures import bundle_of

            return bundle_of(value, with_picture=self._image_bytes is not None)
        bundle = _call(value, "_repr_mimebundle_", include=None, exclude=None)
        bundle = dict(bundle) if isinstance(bundle, dict) else {}
        for method, mime_type in _METHODS.items():
            if mime_type not in bundle and not (mime_type == "image/jpeg" and "image/png" in bundle):
                bundle[mime_type] = _call(value, method)
        return {mime_type: data for mime_type, data in bundle.items() if data is not None}

    def send(self, bundle: dict[str, Any], role: bytes = b"display") -> None:
        """Sends a display, after the text that was printed before it and before any that follows."""
        if not bundle:
            return
        self._streams.deliver()
        if self._extracts:
            from guest_agent.python_cell.extracts import with_strict_json

            strict = with_strict_json(bundle)
            if len(strict) < len(bundle):
                self._channel.queue({"type": "data_dropped"})
            bundle = {**strict, LAST_PART: role}
        for mime_type, content in bundle.items():
            mime_type, data = str(mime_type), _encode(str(mime_type), content)
            if self._image_bytes is not None and mime_type in _RASTER:
                from guest_agent.python_cell.images import fit

                # Each image gets half of what is left, so that later ones still have room.
                mime_type, data = fit(mime_type, data, max(self._image_bytes // 2, _SMALLEST_IMAGE_BYTES))
                self._image_bytes -= len(data)
            # One byte past the limit is enough for the agent to report the loss.
            header = {"type": "display", "index": self._count, "mime_type": mime_type}
            self._channel.queue(header, data[: _MAX_BYTES + 1])
        self._count += 1
        self._channel.deliver()

    def _show_figures(self) -> None:
        pyplot = sys.modules["matplotlib.pyplot"]
        for figure in map(pyplot.figure, pyplot.get_fignums()):
            if not self._was_drawn(figure) and len(figure.get_children()) > 1:
                self.display(figure)
        pyplot.close("all")

    def _adapt_images(self, module: Any) -> None:
        plain_save = module.Image.save

        @functools.wraps(plain_save)
        def save(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
            plain_save(image, fp, *arguments, **options)
            # As on E2B. What a library saves is its own affair.
            by_a_cell = sys._getframe(1).f_code.co_filename.startswith("<cell ")
            if self._extracts and by_a_cell and isinstance(fp, str):
                self.display(image)

        module.Image.save = save
        module.Image.show = lambda image, *_: self.display(image)

    def _adapt_plotly(self, renderers: Any) -> None:
        def show(figure: Any, *_: object, **__: object) -> None:
            from plotly.graph_objects import Figure

            self.display(Figure(figure) if isinstance(figure, dict) else figure)

        renderers.show = functools.wraps(renderers.show)(show)

    def _adapt_pyplot(self, pyplot: Any) -> None:
        from guest_agent.python_cell.charts import remember_boxes

        plain_savefig = pyplot.savefig

        @functools.wraps(plain_savefig)
        def savefig(*arguments: Any, **options: Any) -> Any:
            # After show() there is no current figure, and matplotlib would save a blank one.
            if self._drawn and not pyplot.get_fignums():
                return self._drawn[-1].savefig(*arguments, **options)
            return plain_savefig(*arguments, **options)

        pyplot.savefig = savefig
        pyplot.show = functools.wraps(pyplot.show)(lambda *_, **__: self._show_figures())
        pyplot.Figure.show = lambda figure, *_, **__: self.display(figure)
        remember_boxes(pyplot.Axes)


def _adapt_fonts(font_manager: Any) -> None:
    from guest_agent.python_cell.fonts import add_cjk_fallback

    add_cjk_fallback(font_manager)


def _adapt_progress_bars(notebook: Any) -> None:
    # Its own bars are widgets, which need a browser.
    plain = sys.modules["tqdm.std"]
    notebook.tqdm = notebook.tqdm_notebook = plain.tqdm
    notebook.trange = notebook.tnrange = plain.trange


def _is_plotly(value: object) -> bool:
    figures = sys.modules.get("plotly.basedatatypes")
    return bool(figures and isinstance(value, figures.BaseFigure))


def _displays_itself(value: Any) -> bool:
    """Has a value with `_ipython_display_` display itself, and tells whether it did."""
    if not hasattr(type(value), "_ipython_display_") or _is_plotly(value):
        return False
    value._ipython_display_()
    return True


def _adapt_pandas(pandas: Any) -> None:
    # With no terminal, pandas assumes 80 characters and hides most columns.
    pandas.set_option("display.max_columns", 50, "display.width", 250)


def _call(value: object, method: str, **options: object) -> Any:
    """Looks on the type, so that a class or a mock that answers to any name is not asked."""
    with suppress(Exception):
        result = getattr(type(value), method)(value, **options)
        return result[0] if isinstance(result, tuple) else result
    return None


def _encode(mime_type: str, content: object) -> bytes:
    if isinstance(content, (bytes, bytearray)):
        return bytes(content)
    if not isinstance(content, str):
        return json.dumps(content, default=repr).encode()
    if mime_type in (*_RASTER, "image/gif", "application/pdf"):
        import binascii

        with suppress(ValueError):
            return binascii.a2b_base64(content)
    return content.encode(errors="backslashreplace")
