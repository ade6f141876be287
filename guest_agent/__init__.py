"""Holds all that runs inside a sandbox. It needs only the standard library and msgpack."""
