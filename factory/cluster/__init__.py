"""A thin layer over Ray. No other package imports Ray."""
