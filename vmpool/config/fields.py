"""Defines the kinds of value that several sections share."""

import ipaddress
import os
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from vmpool.text import check_name


def _absolute(path: str) -> str:
    path = os.path.expanduser(path)
    if not os.path.isabs(path) or "\0" in path:
        raise ValueError("give an absolute path")
    return path


AbsolutePath = Annotated[str, AfterValidator(_absolute)]
Name = Annotated[str, AfterValidator(check_name)]
Seconds = Annotated[float, Field(gt=0, le=10 * 365 * 86400)]


class Section(BaseModel):
    """A section is an immutable table that refuses unknown keys and values of the wrong type."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


def split_address(address: str) -> tuple[str, int]:
    """Splits `HOST:PORT`, and takes the brackets off an IPv6 host. Raises ValueError for anything else."""
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise ValueError('write HOST:PORT, such as "127.0.0.1:7420"')
    return host.removeprefix("[").removesuffix("]"), int(port)


def _listen_address(address: str) -> str:
    split_address(address)
    return address


ListenAddress = Annotated[str, AfterValidator(_listen_address)]


def is_loopback(host: str) -> bool:
    """Returns whether a host is `localhost` or a loopback address."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_web_url(url: str) -> str:
    """Returns an http or https URL that has no query, or raises ValueError."""
    parts = urlsplit(url)
    plain = url.isascii() and url.isprintable() and not set(url) & set(' "\\#?')
    if not (plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
        raise ValueError('write a URL with no query, such as "https://example.com/path"')
    return url


def check_trusted_url(url: str) -> str:
    """Returns a URL that uses https or leads to loopback, or raises ValueError."""
    if not (check_web_url(url).startswith("https:") or is_loopback(urlsplit(url).hostname or "")):
        raise ValueError("use https, since anybody on the way could change an answer over http")
    return url


WebUrl = Annotated[str, AfterValidator(check_web_url)]
TrustedUrl = Annotated[str, AfterValidator(check_trusted_url)]
