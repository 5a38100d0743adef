"""Random streams, shared types, filters and distributed operations."""
