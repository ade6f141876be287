"""Serves the protocol of E2B's SDKs. docs/e2b.md says what works and what differs."""
