"""Applying an enhancer to datasets and to directories of images."""
