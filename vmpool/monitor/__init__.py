"""The process that reads what sandboxes do, and holds it against the rules. All its input is hostile."""
