"""Starts, snapshots and restores machines. Nothing above this package knows which runtime it has."""
