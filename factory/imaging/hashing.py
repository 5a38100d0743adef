"""A hash of an image that is independent of its file format."""

import hashlib

from fpfactory.imaging.types import Uint8Image


def hash_pixels(pixels: Uint8Image) -> str:
    """Return the SHA-256 of the shape and values of `pixels`, which is independent of the file name and format."""
    return hashlib.sha256(str(pixels.shape).encode() + pixels.tobytes()).hexdigest()
