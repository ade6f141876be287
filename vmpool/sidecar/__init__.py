"""Holds what the gateway and the monitor share.

Each is a sidecar: an unprivileged process that dies with the daemon.
"""
