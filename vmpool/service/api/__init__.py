"""Implements the methods that every front calls."""
