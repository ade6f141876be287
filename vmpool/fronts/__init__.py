"""The ways in. A front translates, and holds no logic of its own."""
