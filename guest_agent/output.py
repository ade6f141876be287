"""Passes a piece of work's text on to its task: as it comes, or as an excerpt at the end."""

import os
from collections import defaultdict
from contextlib import suppress

from guest_agent.excerpt import Excerpt
from guest_agent.screen import Screen
from guest_agent.settings import settings
from guest_agent.task import Result, Task

# Only root can write here, so no link planted by user code can redirect the agent.
_SAVE_DIR = "/var/log/vmpool"
_BLOCK_BYTES = 4096
_NEWS_BYTES = 2000

_saved_sizes: dict[str, int] = {}


def _make_room() -> None:
    while sum(_saved_sizes.values()) > settings.saved_output_bytes:
        oldest = next(iter(_saved_sizes))
        del _saved_sizes[oldest]
        with suppress(OSError):
            os.unlink(oldest)


class _SavedStream:
    """Writes a whole stream that is too long for its excerpt to a file. The oldest files make room."""

    def __init__(self, name: str) -> None:
        self.path = f"{_SAVE_DIR}/{name}"
        self.size = 0
        self.complete = True
        self._fd = -1
        _make_room()
        with suppress(OSError):
            os.makedirs(_SAVE_DIR, exist_ok=True)
            self._fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)

    def write(self, data: bytes | bytearray) -> None:
        if self.complete:
            written = 0
            with suppress(OSError):
                written = os.write(self._fd, data[: settings.saved_output_bytes - self.size])
            self.size += written
            self.complete = written == len(data)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            _saved_sizes[self.path] = self.size


class LaterOutput:
    """Keeps in a file what is printed while no call listens. A full file is renamed to end in `.1`."""

    def __init__(self, name: str) -> None:
        self.path = f"{_SAVE_DIR}/{name}.later"
        self._news = Excerpt(_NEWS_BYTES)

    def write(self, data: bytes) -> None:
        """Appends to the file, which it makes if need be."""
        self._news.add(data)
        with suppress(OSError):
            if self.path not in _saved_sizes:
                _make_room()
                os.makedirs(_SAVE_DIR, exist_ok=True)
            elif _saved_sizes[self.path] > settings.saved_output_bytes // 16:
                os.rename(self.path, f"{self.path}.1")
                _saved_sizes[f"{self.path}.1"] = _saved_sizes.pop(self.path)
            with open(self.path, "ab", buffering=0) as file:
                # Each file counts, so that their number is bounded too.
                _saved_sizes[self.path] = _saved_sizes.pop(self.path, _BLOCK_BYTES) + file.write(data)

    def take_news(self) -> str:
        """Returns an excerpt of what was written since the last time."""
        if not self._news:
            return ""
        news, self._news = self._news, Excerpt(_NEWS_BYTES)
        return news.text()


class Output:
    """Handles a task's text as its arguments `keep_bytes`, `stream`, `save` and `readable` say."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._streaming = task.arguments.get("stream", False)
        self._saving = task.arguments.get("save", False)
        self._excerpts: dict[str, Excerpt] = {}
        self._saved: dict[str, _SavedStream] = {}
        self._is_readable = task.arguments.get("readable", False)
        self._screens: dict[str, Screen] = defaultdict(Screen)
        self._sizes: dict[str, int] = defaultdict(int)
        self._display_offsets: list[tuple[int, int]] = []

    def write(self, stream: str, data: bytes) -> None:
        """Takes the next bytes of a stream."""
        if self._is_readable and stream in ("stdout", "stderr"):
            data = self._screens[stream].feed(data)
        self._pass_on(stream, data)

    def note_display(self) -> None:
        """Records how much of stdout and of stderr came before the next display."""
        self._flush_screens()
        self._display_offsets.append((self._sizes["stdout"], self._sizes["stderr"]))

    def _flush_screens(self) -> None:
        for stream, screen in self._screens.items():
            self._pass_on(stream, screen.flush())

    def _pass_on(self, stream: str, data: bytes) -> None:
        self._sizes[stream] += len(data)
        if self._streaming:
            self.task.emit(stream, data)
            if not self._saving:
                return
        if (excerpt := self._excerpts.get(stream)) is None:
            excerpt = self._excerpts[stream] = Excerpt(self.task.arguments["keep_bytes"])
        if self._saving and len(excerpt) + len(data) > excerpt.limit:
            if stream not in self._saved:
                self._saved[stream] = _SavedStream(f"{self.task.name}.{stream}")
                self._saved[stream].write(excerpt.head + excerpt.tail)
            self._saved[stream].write(data)
        excerpt.add(data)

    def finish(self, result: Result) -> None:
        """Sends the excerpts unless it was streaming, and finishes the task."""
        self._flush_screens()
        if self._display_offsets:
            result["display_offsets"] = self._display_offsets
        if not self._streaming:
            for stream, excerpt in self._excerpts.items():
                for part in (bytes(excerpt.head), excerpt.dropped, bytes(excerpt.tail)):
                    self.task.emit(stream, part)
        for stream, saved in self._saved.items():
            saved.close()
            if saved.size:
                result.setdefault("saved", {})[stream] = [saved.path, saved.size, saved.complete]
        self.task.finish(result)
