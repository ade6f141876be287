"""Starts, saves and removes guests, for the pools and for paused sandboxes alike."""
