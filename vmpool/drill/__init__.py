"""Implements `vmpool drill`, which tests the walls around a sandbox with canaries of its own."""
