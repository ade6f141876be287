"""Runs the gateway's process."""

from vmpool.gateway.main import main

main()
