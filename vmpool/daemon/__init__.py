"""The daemon process: it puts the service and its fronts together."""
