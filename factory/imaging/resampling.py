"""Resampling prints to another resolution."""

import numpy as np
from PIL import Image

from fpfactory.imaging.decoding import MAX_IMAGE_PIXELS, UnusableImageError
from fpfactory.imaging.types import Uint8Image

_MAX_SIDE_PX = 60_000  # pixels at 500 dpi


def check_scaled_size(pixels: Uint8Image, dpi: float) -> None:
    """Raise UnusableImageError if `pixels` would be too large after resampling from `dpi` to 500 dpi."""
    if pixels.size * (500 / dpi) ** 2 > MAX_IMAGE_PIXELS:
        raise UnusableImageError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels at 500 dpi")
    if max(pixels.shape) * 500 / dpi > _MAX_SIDE_PX:
        raise UnusableImageError(f"it has a side of more than {_MAX_SIDE_PX:,} pixels at 500 dpi")


def resample_image(pixels: Uint8Image, scale: float) -> Uint8Image:
    """Resize `pixels` by `scale` with a Lanczos filter. If `scale` is 1, return `pixels` without a copy."""
    if scale == 1:
        return pixels
    size = tuple(max(1, round(side * scale)) for side in reversed(pixels.shape))
    return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS))  # type: ignore[arg-type]
