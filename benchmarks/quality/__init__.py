"""Accuracy and realism benchmarks."""
