"""Training the `ridge` generator."""
