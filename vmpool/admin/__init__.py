"""Holds the operator's commands that never run inside the daemon: setup, doctor and install."""
