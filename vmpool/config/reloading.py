"""Keeps a reload from changing the keys that need a restart."""

from vmpool.config.sections import Config

_FIXED = {
    "server": ("socket", "socket_group", "listen"),
    "ports": ("listen", "url"),
    "monitor": ("enabled",),
    "audit": ("enabled",),
    "traces": ("endpoint", "sample"),
}


def keep_fixed_keys(old: Config, new: Config) -> tuple[Config, list[str]]:
    """Returns the new configuration with the fixed keys' old values, and the keys whose change is ignored."""
    ignored, sections = [], {}
    for name, keys in _FIXED.items():
        was, now = getattr(old, name), getattr(new, name)
        # A new certificate can be put in, but TLS cannot be turned on or off.
        if name == "server" and bool(was.tls_cert) != bool(now.tls_cert):
            keys = (*keys, "tls_cert", "tls_key")
        changed = {key: getattr(was, key) for key in keys if getattr(was, key) != getattr(now, key)}
        ignored += [f"{name}.{key}" for key in changed]
        sections[name] = now.model_copy(update=changed)
    if old.cluster != new.cluster:
        ignored.append("cluster")
    return new.model_copy(update=sections | {"cluster": old.cluster}), ignored
