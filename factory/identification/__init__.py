"""One-to-many search over embeddings."""
