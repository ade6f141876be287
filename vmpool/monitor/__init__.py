"""The monitor is a process that checks what sandboxes do against the rules. All its input is hostile."""
