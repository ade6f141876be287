"""Defines the section that joins a daemon to others."""

import os
import socket
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from vmpool.config.fields import AbsolutePath, ListenAddress, Section


def _check_url(url: str) -> str:
    if "@" in url:
        raise ValueError("a login stays out of this file; use nats_login_file")
    parts = urlsplit(url)
    plain = url.isascii() and url.isprintable() and " " not in url and parts.path in ("", "/")
    if not (plain and parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0):
        raise ValueError('write nats://HOST:PORT, or tls://HOST:PORT, such as "nats://10.0.0.5:4222"')
    return url


_Urls = Annotated[
    list[Annotated[str, AfterValidator(_check_url)]],
    Field(min_length=1),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class ClusterConfig(Section):
    """`[cluster]` says how this node reaches NATS, and how other nodes reach it."""

    nats: _Urls
    secret_file: AbsolutePath
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,32}$")] = "vmpool"
    node: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,253}$")] = Field(
        default_factory=lambda: os.environ.get("VMPOOL_NODE") or socket.gethostname(), validate_default=True
    )
    listen: ListenAddress = "0.0.0.0:7422"
    advertise: ListenAddress | None = None
    replicas: int = Field(default=1, ge=1, le=5)
    nats_login_file: AbsolutePath | None = None
    nats_ca_file: AbsolutePath | None = None

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if self.nats_ca_file and not all(url.startswith("tls:") for url in self.nats):
            raise ValueError("nats_ca_file is for URLs that start with tls://")
        return self
