"""The configuration file."""

from vmpool.config.fields import split_address
from vmpool.config.loading import load_config
from vmpool.config.sections import Config, LimitsConfig, PoolConfig, ServerConfig

__all__ = ["Config", "LimitsConfig", "PoolConfig", "ServerConfig", "load_config", "split_address"]
