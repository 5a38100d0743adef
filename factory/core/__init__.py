"""Errors, frame sizes and label names, which depend on nothing else in the package."""
