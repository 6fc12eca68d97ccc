"""Benchmarks. `python -m perf --help` lists them, and README.md gives the method."""
