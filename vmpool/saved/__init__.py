"""Paused sandboxes and named snapshots on disk. These are users' data, and never a cache."""
