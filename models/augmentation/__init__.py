"""Degraded crops of prints with their ground truth, from which recognizers and enhancers learn."""
