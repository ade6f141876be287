"""Builds templates from OCI images and Containerfiles. Every step runs in a sandbox, and none on the host."""
