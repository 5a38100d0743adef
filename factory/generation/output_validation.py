"""Detecting a broken generator from its output, before anything is stored."""

import torch
from torch import Tensor

_MIN_GREY_RANGE = 2  # an image with a smaller range is blank


def find_output_defect(images: Tensor, pixels: Tensor, allows_blank_fingers: bool) -> str | None:
    """Check a rendered batch for non-finite values, and for a finger whose impressions are all blank.

    Args:
        images: the generator's output, [F, I, ...].
        pixels: `images` as uint8.
        allows_blank_fingers: if true, blank fingers are no defect.

    Returns:
        The defect's name for an error message, or None.
    """
    if not images.sum(dtype=torch.float32).isfinite():
        return "NaN"
    if allows_blank_fingers:
        return None
    grey_ranges = pixels.flatten(2).amax(2) - pixels.flatten(2).amin(2)
    return "blank images" if (grey_ranges < _MIN_GREY_RANGE).all(1).any() else None
