"""The audit log: JSON lines in a hash chain, with signed checkpoints. docs/audit.md gives the format."""
