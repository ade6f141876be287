"""Handles quotes, escapes and variables in a Containerfile's arguments."""

import re
from collections.abc import Mapping

_VARIABLE = re.compile(
    r"\$(?:(\w+)|\{(\w+)(?:(:?[-+?]|##?|%%?|//?)((?:\\.|[^{}\\]|\{[^{}]*\})*))?\})", re.ASCII
)
_PATTERN_AND_REPLACEMENT = re.compile(r"((?:\\.|[^/])*+)/?(.*)", re.DOTALL)


def split(
    text: str,
    variables: Mapping[str, str],
    escape: str = "\\",
    at_spaces: bool = True,
    keeps_escapes: bool = False,
) -> list[str]:
    """Splits text into words, removes quotes and expands variables.

    A variable's value is never split. Raises ValueError for an open quote or a wrong variable.
    """
    words: list[str] = []
    word: str | None = None
    quote, position = "", 0
    while position < len(text):
        char, following = text[position], text[position + 1 : position + 2]
        position += 1
        if char.isspace() and at_spaces and not quote:
            if word is not None:
                words.append(word)
            word = None
            continue
        if char == quote or (char in "'\"" and not quote):
            quote = "" if quote else char
            char = ""
        elif char == escape and quote != "'" and (not quote or following in ('"', "$", escape)):
            char, position = f"\\{following}" if keeps_escapes else following, position + 1
        elif char == "$" and quote != "'":
            if match := _VARIABLE.match(text, position - 1):
                char, position = _value(match, variables, escape), match.end()
            elif following == "{":
                raise ValueError("after ${NAME, write } or one of :- - :+ + :? ? # ## % %% / //")
        word = (word or "") + char
    if quote:
        raise ValueError(f"a {quote} is not closed")
    return words if word is None else [*words, word]


def expand(text: str, variables: Mapping[str, str], escape: str = "\\") -> str:
    """Removes quotes and expands variables, without splitting at spaces."""
    return "".join(split(text, variables, escape, at_spaces=False))


def expand_here_document(text: str, variables: Mapping[str, str]) -> str:
    """Expands the variables in a here-document, where quotes are ordinary characters."""
    pattern = re.compile(rf"(?:{_VARIABLE.pattern})|\\(\$)", re.ASCII)
    return pattern.sub(lambda match: match[5] or _value(match, variables, "\\"), text)


def _value(match: re.Match[str], variables: Mapping[str, str], escape: str) -> str:
    name, operator, operand = match[1] or match[2], match[3] or "", match[4]
    value = variables.get(name)
    if operator.startswith(("#", "%")):
        return _trim(value or "", operator, _pattern(operand, variables, escape))
    if operator.startswith("/"):
        parts = _PATTERN_AND_REPLACEMENT.fullmatch(operand)
        assert parts
        replacement = expand(parts[2], variables, escape)
        # An empty match, as `*` has at the very end, replaces nothing.
        return _pattern(parts[1], variables, escape).sub(
            lambda found: found[0] and replacement, value or "", count=0 if operator == "//" else 1
        )
    is_set = bool(value) if operator.startswith(":") else value is not None
    if operator.endswith("?") and not is_set:
        raise ValueError(f"{name} is not set; give it with --build-arg")
    if operator.endswith("+") and not is_set:
        return ""
    if operator.endswith("+") or (operator.endswith("-") and not is_set):
        return expand(operand, variables, escape)
    return value or ""


def _pattern(text: str, variables: Mapping[str, str], escape: str) -> re.Pattern[str]:
    """Compiles the pattern of a substitution, in which only `*` and `?` are special."""
    glob = "".join(split(text, variables, escape, at_spaces=False, keeps_escapes=True))
    tokens = re.findall(r"\\.|.", glob, re.DOTALL)
    parts = ({"*": ".*", "?": "."}.get(token) or re.escape(token[-1]) for token in tokens)
    return re.compile("".join(parts), re.DOTALL)


def _trim(value: str, operator: str, pattern: re.Pattern[str]) -> str:
    """Removes a matching prefix (`#`) or suffix (`%`): the shortest, or with two signs the longest."""
    lengths = range(len(value) + 1)
    for length in lengths if len(operator) == 1 else reversed(lengths):
        if operator[0] == "#" and pattern.fullmatch(value[:length]):
            return value[length:]
        if operator[0] == "%" and pattern.fullmatch(value[len(value) - length :]):
            return value[: len(value) - length]
    return value
