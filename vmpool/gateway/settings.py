"""Reads the secrets and files that the gateway cannot read itself, and makes the guests' placeholders."""

import os
import ssl
from pathlib import Path
from typing import Any

from vmpool.config import Config, PoolConfig
from vmpool.errors import HostError
from vmpool.gateway.messages import Configure, SecretSettings
from vmpool.text import decode_file

_MIN_VALUE_LENGTH, _MAX_VALUE_LENGTH = 8, 8192
_MAX_CA_FILE_BYTES = 1 << 20


def placeholder(name: str) -> str:
    """Returns the text that a guest holds in place of a secret.

    It need not be hidden, since the gateway knows a sandbox by its connection.
    """
    return f"vmpool-{name}-placeholder"


def guest_settings(config: Config, pool: PoolConfig, state_dir: Path) -> dict[str, Any]:
    """Returns the arguments of the agent's `network` operation for a pool's guests. It blocks."""
    settings: dict[str, Any] = {
        "env": {config.secrets[name].variable(name): placeholder(name) for name in pool.secrets}
    }
    if pool.secrets:
        from vmpool.gateway import authority

        settings["authority"] = authority.certificate_of(authority.load_or_create(state_dir))
    return settings


def gateway_settings(config: Config, state_dir: Path) -> Configure:
    """Returns all that the gateway needs of the configuration.

    It blocks, and raises HostError if a secret or a file is unusable.
    """
    trusted_pem = read_ca_file(config)
    secrets = read_secrets(config)
    authority_pem = None
    if secrets:
        from vmpool.gateway import authority

        authority_pem = authority.load_or_create(state_dir)
    return Configure(
        resolvers=config.network.resolvers,
        addresses=config.network.addresses,
        trusted_pem=trusted_pem,
        ports_url=config.ports.url,
        in_cluster=bool(config.cluster),
        secrets=secrets,
        authority_pem=authority_pem,
    )


def read_secrets(config: Config) -> dict[str, SecretSettings]:
    """Reads the secrets that some pool uses, with their values."""
    return {
        name: SecretSettings(
            hosts=[str(rule) for rule in secret.rules(config.hosts)],
            header=secret.header,
            placeholder=placeholder(name),
            value=_read_value(config, name),
        )
        for name, secret in config.secrets.items()
        if any(name in pool.secrets for pool in config.pools.values())
    }


def _read_text(path: str, key: str, limit: int) -> str:
    # The key stands for the path, in case that is a value pasted in the wrong place.
    try:
        with open(path, "rb") as file:
            return decode_file(file.read(limit + 1))
    except OSError as error:
        raise HostError(f"Cannot read the file that {key} names: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise HostError(f"The file that {key} names is not text. Check the path.") from None


def _read_value(config: Config, name: str) -> str:
    secret = config.secrets[name]
    if secret.value_file:
        value = _read_text(secret.value_file, f"secrets.{name}.value_file", 4 * _MAX_VALUE_LENGTH).strip()
    elif not (value := os.environ.get(secret.value_env or "", "").strip()):
        raise HostError(
            f"The variable that secrets.{name}.value_env names is not set. Set it for the daemon."
        )
    if not (_MIN_VALUE_LENGTH <= len(value) <= _MAX_VALUE_LENGTH and value.isascii() and value.isprintable()):
        raise HostError(
            f"The value of secrets.{name} cannot go in a header. "
            f"It must be one line of {_MIN_VALUE_LENGTH} to {_MAX_VALUE_LENGTH} ASCII characters."
        )
    return value


def read_ca_file(config: Config) -> str | None:
    """Returns the extra certificates that the gateway is to trust, as PEM, if any are configured."""
    if not config.network.ca_file:
        return None
    text = _read_text(config.network.ca_file, "network.ca_file", _MAX_CA_FILE_BYTES)
    # Bundles often have comments in other scripts, which `ssl` refuses.
    text = text.encode("ascii", "ignore").decode()
    try:
        if len(text) > _MAX_CA_FILE_BYTES:
            raise ValueError
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text or " ")
    except (ssl.SSLError, ValueError):
        raise HostError(
            "network.ca_file is unusable. Give a file of PEM certificates, up to 1 MiB."
        ) from None
    return text
