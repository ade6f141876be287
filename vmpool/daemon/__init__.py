"""Runs the daemon process, which puts the service and its fronts together."""
