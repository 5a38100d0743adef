"""Training Finger-UNet."""
