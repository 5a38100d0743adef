"""Training the `cgan` generator."""
