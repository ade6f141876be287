"""A sandbox's only way out, and the way in to its ports: an unprivileged process beside the daemon.

The daemon imports `supervisor`, `settings` and `authority`. All else runs in the gateway's own process.
"""
