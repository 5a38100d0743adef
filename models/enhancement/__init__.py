"""Finger-UNet (arXiv 2310.00629): the network, its losses, its augmentation and its metrics."""
