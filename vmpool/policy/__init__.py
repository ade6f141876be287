"""Decides what a sandbox may reach. These are pure functions: nothing here opens a socket."""
