"""Keeps clones of a snapshot ready, and hands them out."""
