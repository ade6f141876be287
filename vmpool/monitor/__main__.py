"""Runs the monitor's process."""

from vmpool.monitor.main import main

main()
