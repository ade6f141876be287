"""Runs the programs of a batch: scripts that start from a file, and end with an exit status."""
