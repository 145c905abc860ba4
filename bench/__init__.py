"""Benchmarks. Run each from the top of a checkout, as in `python -m bench.chaos`."""
