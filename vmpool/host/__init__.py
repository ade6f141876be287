"""Wraps the Linux facilities that both runtimes build on."""
