"""Defines the sandbox and the table of all sandboxes. `lifecycle` changes them."""
