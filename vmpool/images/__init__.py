"""Builds and finds what runtimes need: binaries, the guest kernel, the agent image and templates."""
