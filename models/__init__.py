"""Networks, losses and the procedural finger. This package imports neither Ray, S3 nor `factory`."""
