"""Owns each sandbox's life, from its claim to its end."""
