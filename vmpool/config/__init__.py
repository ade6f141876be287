"""Defines, reads and validates the configuration file."""

from vmpool.config.access import OauthConfig, ServerConfig
from vmpool.config.fields import split_address
from vmpool.config.loading import load_config
from vmpool.config.sections import Config, LimitsConfig, LiveConfig, PoolConfig

__all__ = [
    "Config",
    "LimitsConfig",
    "LiveConfig",
    "OauthConfig",
    "PoolConfig",
    "ServerConfig",
    "load_config",
    "split_address",
]
