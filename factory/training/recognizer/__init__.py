"""Training recognizers."""
