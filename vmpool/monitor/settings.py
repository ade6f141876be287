"""Picks out what the monitor needs of the configuration. This runs in the daemon."""

from vmpool.config import Config
from vmpool.monitor.messages import Configure, RuleSettings


def monitor_settings(config: Config) -> Configure:
    """Returns the order that configures the monitor, with the rules that are enabled."""
    rules = {
        name: RuleSettings(
            events=list(rule.events),
            match=rule.match,
            ignore=rule.ignore,
            count=rule.count,
            within_s=rule.within_s,
            distinct=rule.distinct,
            pools=rule.pools,
            action=list(rule.action),
        )
        for name, rule in config.rules.items()
        if rule.enabled
    }
    return Configure(rules, config.monitor.max_events_per_s)
