"""`vmpool drill`: tries the walls around a sandbox, with canaries of its own."""
