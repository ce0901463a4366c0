"""Measures dataserver beside other loaders. Run `python -m benchmarks --help`."""
