"""Training the `stylegan2` generator."""
