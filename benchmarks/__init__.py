"""Benchmarks. Run each on an idle machine, as `python -m benchmarks.speed.NAME` or `benchmarks.quality.NAME`."""
