"""Cutting a frame of any size from an image."""

import numpy as np
from PIL import Image

from fpfactory.imaging.types import Uint8Image


def estimate_background_level(pixels: Uint8Image) -> int:
    """Return the upper quartile of the border pixels."""
    return int(np.quantile(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), 0.75))


def compute_crop_origin(centre: tuple[float, float], width: int, height: int) -> tuple[int, int]:
    """Return the x and y, in the source image, of the top left pixel of `crop_image`."""
    return round(centre[1] - width / 2), round(centre[0] - height / 2)


def crop_image(pixels: Uint8Image, centre: tuple[float, float], width: int, height: int) -> Uint8Image:
    """Return the [height, width] crop of `pixels` around `centre` (y, x), padded with the background level."""
    canvas = Image.new("L", (width, height), estimate_background_level(pixels))
    left, top = compute_crop_origin(centre, width, height)
    canvas.paste(Image.fromarray(pixels), (-left, -top))
    return np.array(canvas)
