"""The audit log is JSON lines in a hash chain, with signed checkpoints. docs/audit.md gives the format."""
