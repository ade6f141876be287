"""Handles quotes, escapes and variables in a Containerfile's arguments."""

import re
from collections.abc import Mapping

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?[-+?])((?:[^{}]|\{[^{}]*\})*))?\})", re.ASCII)


def _value(match: re.Match[str], variables: Mapping[str, str], escape: str) -> str:
    name, operator = match[1] or match[2], match[3] or ""
    value = variables.get(name)
    is_set = bool(value) if operator.startswith(":") else value is not None
    if operator.endswith("?") and not is_set:
        raise ValueError(f"{name} is not set; give it with --build-arg")
    if operator.endswith("+") and not is_set:
        return ""
    if operator.endswith("+") or (operator.endswith("-") and not is_set):
        return expand(match[4], variables, escape)
    return value or ""


def split(text: str, variables: Mapping[str, str], escape: str = "\\", at_spaces: bool = True) -> list[str]:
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
            char, position = following, position + 1
        elif char == "$" and quote != "'":
            if match := _VARIABLE.match(text, position - 1):
                char, position = _value(match, variables, escape), match.end()
            elif following == "{":
                raise ValueError("of the ${...} forms, only ${A}, ${A:-b}, ${A:+b} and ${A:?} are known")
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
