"""Runs gVisor, through runsc."""
