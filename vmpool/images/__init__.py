"""Builds and finds the guest kernel, the agent image and templates."""
