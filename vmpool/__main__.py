"""Runs the command line, as `python -m vmpool`."""

from vmpool.cli import main

main()
