"""Holds the daemon's ends of the gateway and the monitor."""
