"""Runs in the default interpreter before the snapshot, so that every clone has these loaded."""

for module in ("collections", "datetime", "functools", "itertools", "math", "pathlib", "random", "time"):
    __import__(module)
