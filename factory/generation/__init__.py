"""Rendering synthetic fingers into a dataset."""
