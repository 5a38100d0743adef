"""Recognizers: backbones, the CosFace head and augmentations."""
