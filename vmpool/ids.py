"""Makes sandbox ids and the keys of URLs. Each is a DNS label that holds the tag of the node that made it."""

import base64
import os
import re

_ID = re.compile(r"sb([0-9a-f]{8})[a-z2-7]{24}")
_ID_AND_SECRET = re.compile(r"(sb[0-9a-f]{8}[a-z2-7]{24})[a-z2-7]{20}")
_URL_KEY = re.compile(r"([0-9a-f]{8})[a-z2-7]{32}")


def _random(count: int) -> str:
    return base64.b32encode(os.urandom(count)).decode().lower()


def new_id(tag: str) -> str:
    """Returns a new sandbox id: 34 characters, with 120 random bits."""
    return f"sb{tag}{_random(15)}"


def new_port_secret() -> str:
    """Returns what follows a sandbox's id in the name that opens its public ports: 100 random bits."""
    return _random(15)[:20]


def without_secret(name: str) -> str:
    """Returns the id in a name that E2B's SDKs were given. Any other text stays as it is."""
    return match[1] if len(name) > 34 and (match := _ID_AND_SECRET.fullmatch(name)) else name


def new_url_key(tag: str) -> str:
    """Returns a new key for a URL, with 160 random bits."""
    return tag + _random(20)


def tag_in_id(sandbox_id: str) -> str | None:
    """Returns the node's tag in a sandbox id, or None if the id is malformed."""
    return match[1] if (match := _ID.fullmatch(sandbox_id)) else None


def tag_in_url_key(key: str) -> str | None:
    """Returns the node's tag in a URL's key, or None if the key is malformed."""
    return match[1] if (match := _URL_KEY.fullmatch(key)) else None
