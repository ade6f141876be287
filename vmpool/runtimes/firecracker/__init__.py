"""Firecracker, always under its jailer."""
