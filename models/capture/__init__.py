"""Capture types, finger placement, skin conditions and degradations."""
