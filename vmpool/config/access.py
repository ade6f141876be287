"""Defines the sections on who may call, by which way, and for how much."""

import grp
import re
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from vmpool import paths
from vmpool.config.fields import (
    AbsolutePath,
    ListenAddress,
    Name,
    Section,
    TrustedUrl,
    is_loopback,
    split_address,
)

_Scope = Annotated[str, Field(pattern=r"^[!#-\[\]-~]+$")]
_Word = Annotated[str, Field(min_length=1)]


class ServerConfig(Section):
    """`[server]` says where the daemon listens, and with what TLS."""

    socket: AbsolutePath = Field(default_factory=paths.default_socket)
    socket_group: str | None = None
    listen: ListenAddress | None = None
    tls_cert: AbsolutePath | None = None
    tls_key: AbsolutePath | None = None
    behind_proxy: bool = False
    allowed_hosts: list[str] = []
    allowed_origins: list[str] = []
    accept_known_holes: bool = False

    @property
    def listens_beyond_loopback(self) -> bool:
        return bool(self.listen and not is_loopback(split_address(self.listen)[0]))

    @field_validator("socket_group")
    @classmethod
    def _check_group(cls, group: str) -> str:
        try:
            grp.getgrnam(group)
        except KeyError:
            raise ValueError("no such group exists; create it with `groupadd`") from None
        return group

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        if self.listens_beyond_loopback and not (self.tls_cert or self.behind_proxy):
            raise ValueError(
                "listen is beyond loopback, where tokens would travel in the clear; set tls_cert and "
                "tls_key, or behind_proxy = true if a proxy in front does the TLS"
            )
        return self


class E2bConfig(Section):
    """`[e2b]` configures the front that serves E2B's API."""

    domain: str | None = None
    templates: dict[str, Name] = {}
    public_ports: bool = True

    @field_validator("domain")
    @classmethod
    def _check_domain(cls, domain: str) -> str:
        if not re.fullmatch(r"([a-z0-9-]{1,63}\.)*[a-z][a-z0-9-]{0,62}(:[0-9]{1,5})?", domain.lower()):
            raise ValueError('give a name, perhaps with a port, such as "sandboxes.example.com"')
        return domain.lower()


class QuotaConfig(Section):
    """`[quota]` and `[tenants.NAME]` limit what one tenant may use."""

    max_sandboxes: int | None = Field(default=None, ge=0)
    max_memory_mib: int | None = Field(default=None, ge=0)
    max_stored_mib: int = Field(default=20_480, ge=0)
    max_connections: int = Field(default=1024, ge=1)
    max_buffered_mib: int = Field(default=512, ge=64)
    requests_per_s: float | None = Field(default=None, ge=0.001, le=1e9)


class OauthConfig(Section):
    """`[oauth]` names the issuer whose access tokens the daemon accepts."""

    issuer: TrustedUrl
    resource: TrustedUrl
    audience: _Word | None = None
    jwks_url: TrustedUrl | None = None
    tenant_claim: _Word = "sub"
    scope: _Scope | None = None
    list_scope: _Scope | None = None
    pools: list[str] | None = None

    @property
    def advertised_scopes(self) -> list[str]:
        """Lists what clients are to ask for. An issuer refuses a scope that it does not know."""
        return [scope for scope in (self.scope, self.list_scope) if scope]
