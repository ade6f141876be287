"""The Python client. It imports little, because `vmpool run` pays for every import."""
