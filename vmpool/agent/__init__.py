"""Holds the host's end of the agent protocol. Everything that arrives here may be hostile."""
