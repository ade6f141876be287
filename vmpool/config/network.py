"""Defines the sections on the network: resolvers, secrets, and the listener for sandboxes' ports."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from vmpool.config.fields import AbsolutePath, ListenAddress, Section, is_loopback, split_address
from vmpool.policy.hosts import parse_address, parse_authority, parse_name
from vmpool.policy.rules import ALL_PORTS, Rule, expand, parse_rule

_HTTPS = range(443, 444)
_FRAMING_HEADERS = ("host", "connection", "content-length", "transfer-encoding", "upgrade", "accept-encoding")


def _resolver(text: str) -> str:
    if isinstance(parse_authority(text, 53)[0], str):
        raise ValueError('give an address, such as "10.0.0.2" or "127.0.0.1:5353"')
    return text


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", name):
        raise ValueError("give the name of an environment variable")
    return name


RuleText = Annotated[str, AfterValidator(lambda text: str(parse_rule(text)))]
Variable = Annotated[str, AfterValidator(_variable)]


class NetworkConfig(Section):
    """`[network]` says how the gateway resolves names, and which extra certificates it trusts."""

    resolvers: list[Annotated[str, AfterValidator(_resolver)]] = []
    addresses: dict[
        Annotated[str, AfterValidator(parse_name)],
        Annotated[str, AfterValidator(lambda text: str(parse_address(text)))],
    ] = {}
    ca_file: AbsolutePath | None = None


class SecretConfig(Section):
    """`[secrets.NAME]` says where a secret's value comes from, and which hosts get it."""

    hosts: list[str] = Field(min_length=1)
    header: str = "Authorization"
    env: Variable | None = None
    value_file: AbsolutePath | None = None
    value_env: Variable | None = None

    @field_validator("header")
    @classmethod
    def _check_header(cls, header: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", header) or header.lower() in _FRAMING_HEADERS:
            raise ValueError('give only the name of a header that carries a credential, such as "X-Api-Key"')
        return header

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.value_file is None) == (self.value_env is None):
            raise ValueError("set either value_file or value_env")
        return self

    def variable(self, name: str) -> str:
        """Returns the name of the environment variable that holds the placeholder in a sandbox."""
        return self.env or re.sub(r"\W", "_", name).upper()

    def rules(self, lists: Mapping[str, Sequence[str]]) -> list[Rule]:
        """Returns the rules for the hosts that get the secret. A rule with no port is for 443."""
        rules = expand(self.hosts, lists)
        for rule in rules:
            if rule.hosts == "*" or not isinstance(rule.hosts, str):
                raise ValueError(f"a secret goes only to hosts that are named, and `{rule}` is no name")
        return [Rule(rule.hosts, _HTTPS) if rule.ports == ALL_PORTS else rule for rule in rules]


class PortsConfig(Section):
    """`[ports]` configures the listener and the URLs that lead to ports in sandboxes."""

    listen: ListenAddress | None = None
    url: str | None = None

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        match = re.fullmatch(r"(https?)://\*\.([^/]+)/?", url.lower())
        if not match or not isinstance(parse_authority(match[2], 80)[0], str):
            raise ValueError('write a wildcard origin, such as "https://*.sandboxes.example.com"')
        return f"{match[1]}://*." + match[2].removesuffix({"http": ":80", "https": ":443"}[match[1]])

    @model_validator(mode="after")
    def _check_reach(self) -> Self:
        if self.url and not self.listen:
            raise ValueError("url needs listen, the address that its names lead to")
        if self.listen and not self.url and not is_loopback(split_address(self.listen)[0]):
            raise ValueError("a listener beyond loopback needs url, so that each page has its own origin")
        return self
