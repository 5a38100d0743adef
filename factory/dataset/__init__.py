"""The dataset format, its builder and its readers."""
