"""Reads a .dockerignore file, whose rules differ from Git's."""

import posixpath
import re
from pathlib import Path

from vmpool.client.text_files import read_text
from vmpool.errors import BadRequest
from vmpool.text import printable

_TOKEN = re.compile(r"\*\*/?|\\.|\[(?:\\.|[^\]\\])+\]|.")


class IgnoreFile:
    """An ignore file lists what a build's context leaves out.

    Patterns start at the top of the context. The last one that matches a path or one of its parents decides.
    """

    def __init__(self, text: str = "", file_name: str = "") -> None:
        self._rules: list[tuple[re.Pattern[str], bool]] = []
        for number, line in enumerate(text.split("\n"), 1):
            if line.startswith("#") or not (line := line.strip()):
                continue
            try:
                self._rules.append((_compile(line.removeprefix("!").strip()), not line.startswith("!")))
            except (ValueError, re.error):
                raise BadRequest(
                    f"{file_name}, line {number}: `{printable(line, 100)}` is not a valid pattern."
                ) from None

    @classmethod
    def find(cls, context: Path, containerfile: Path | None) -> "IgnoreFile":
        """Reads the Containerfile's own ignore file if it has one, and otherwise the context's."""
        suffixes = (".containerignore", ".dockerignore")
        own = (
            [containerfile.with_name(containerfile.name + suffix) for suffix in suffixes]
            if containerfile
            else []
        )
        for path in (*own, *(context / suffix for suffix in suffixes)):
            if path.is_file():
                return cls(read_text(path), str(path))
        return cls()

    @property
    def has_exceptions(self) -> bool:
        """Says whether a path may be kept although its directory is left out."""
        return not all(ignores for _, ignores in self._rules)

    def ignores(self, path: str) -> bool:
        """Says whether a path, relative to the context, is left out."""
        return next((ignores for pattern, ignores in reversed(self._rules) if pattern.fullmatch(path)), False)


def _compile(pattern: str) -> re.Pattern[str]:
    """Returns a regular expression for the paths that a pattern matches, and all paths below them."""
    if not pattern:
        raise ValueError
    tokens = _TOKEN.findall(posixpath.normpath(pattern).lstrip("/"))
    parts = [_translate(token) for token in tokens]
    if tokens[-1:] == ["**"]:
        parts[-1] = ".*"
    # Docker takes `**.pem` for any path with that ending, but only if the rest is plain text.
    if tokens[:1] == ["**"] and not any(token[0] in "*?[\\" for token in tokens[1:]):
        parts[0] = ".*"
    return re.compile("".join(parts) + "(?:/.*)?", re.DOTALL)


def _translate(token: str) -> str:
    match token:
        case "**" | "**/":
            return "(?:.*/)?"
        case "*":
            return "[^/]*"
        case "?":
            return "[^/]"
        case "[" | "\\":
            raise ValueError
        case _ if token.startswith("["):
            members = re.findall(r"\\.|.", token[1:-1])
            return f"[{''.join(char if char in '^-' else re.escape(char[-1]) for char in members)}]"
    return re.escape(token[-1])
