"""Adapts the public client to agent frameworks. Each module needs the extra of the same name."""
