"""Defines what clients, the daemon and other nodes send each other."""
