"""Conversion of arrays and tensors to 8-bit grey images."""

from typing import Any

import numpy as np
from PIL import Image

from fpfactory.imaging.decoding import UnusableImageError
from fpfactory.imaging.grayscale import to_grayscale
from fpfactory.imaging.types import Uint8Image

_CHANNEL_COUNTS = (3, 4)  # RGB and RGBA
_MIN_CHANNEL_CORRELATION = 0.3  # between the gradients of two channels; those of different images are near 0


def _to_numpy(image: Any) -> np.ndarray:
    if hasattr(image, "detach"):  # a torch tensor; NumPy has no bfloat16
        tensor = image.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    try:
        return np.asarray(image)
    except ValueError as error:
        raise UnusableImageError(f"it is not a rectangular array ({error})") from None


def _to_uint8(values: np.ndarray) -> Uint8Image:
    if values.dtype == np.uint8:
        return values
    minimum = values.min()
    maximum = values.max()
    if values.dtype.kind == "f" and minimum >= 0 and maximum <= 1:
        return np.rint(values * 255).astype(np.uint8)
    if minimum >= 0 and 1 < maximum <= 255 and (values.dtype.kind != "f" or not (values % 1).any()):
        return values.astype(np.uint8)
    if values.dtype == np.uint16 and values.ndim == 2:
        return to_grayscale(Image.fromarray(values), {})
    raise UnusableImageError(
        f"it is {values.dtype} with values from {minimum:g} to {maximum:g}, so black and white are ambiguous: "
        "give integers from 0 to 255, or floats from 0 to 1"
    )


def _is_image_stack(channels: np.ndarray) -> bool:
    """Return whether [3 or 4, height, width] holds unrelated images instead of the colour channels of one."""
    gradients = np.diff(channels[:3].astype(np.float32)).reshape(3, -1)
    if not gradients.std(axis=1).all():
        return False
    return bool(np.abs(np.triu(np.corrcoef(gradients), 1)).max() < _MIN_CHANNEL_CORRELATION)


def convert_array(image: Any) -> Uint8Image:
    """Convert an array or tensor to an 8-bit grey image.

    Args:
        image: Grey, RGB or RGBA values, with channels first or last.

    Returns:
        The pixels, [height, width].

    Raises:
        UnusableImageError: The dtype, shape or value range of `image` is unsupported or ambiguous.
    """
    values = _to_numpy(image)
    if values.dtype.kind not in "uif" or not values.size:
        raise UnusableImageError(
            f"it is a {type(image).__name__} of {values.dtype} {list(values.shape)}: "
            "give a numeric array, a Pillow image, a Sample, a path, bytes or a binary file object"
        )
    shape = list(values.shape)
    values = values.squeeze()
    if values.ndim == 2:
        return _to_uint8(values)
    if values.ndim != 3 or (values.shape[0] in _CHANNEL_COUNTS) == (values.shape[2] in _CHANNEL_COUNTS):
        raise UnusableImageError(
            f"its shape {shape} is not clearly one image: give [height, width], or 3 or 4 channels first or last"
        )
    if values.shape[0] in _CHANNEL_COUNTS:
        if _is_image_stack(values):
            raise UnusableImageError(f"its shape {shape} holds different images, not colour channels: give one image")
        values = np.moveaxis(values, 0, 2)
    return to_grayscale(Image.fromarray(_to_uint8(values)), {})
