"""Runs Firecracker, always under its jailer."""
