"""Tenants, leases and limits: all the logic behind every front."""
