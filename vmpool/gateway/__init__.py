"""The gateway is a sandbox's only way out, and the way in to its ports.

It is an unprivileged process beside the daemon.

The daemon imports `supervisor`, `messages`, `settings` and `authority`. All else runs in the gateway's own
process.
"""
