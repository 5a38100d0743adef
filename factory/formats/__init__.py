"""A codec for each file format."""
