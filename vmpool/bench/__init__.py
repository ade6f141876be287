"""Measures each figure beside its baseline, in one run. docs/benchmarks.md gives the method."""
