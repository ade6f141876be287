"""Backs up what users stored, and restores it. docs/architecture.md gives the format."""
