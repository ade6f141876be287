"""Holds the protocols by which callers reach the service. A front translates, and has no logic of its own."""
