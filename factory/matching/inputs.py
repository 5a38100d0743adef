"""Loading a print from any input type that the Python API accepts."""

import io
import os
from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.sample import Sample
from fpfactory.imaging.arrays import convert_array
from fpfactory.imaging.decoding import DecodedImage, UnusableImageError, decode_image
from fpfactory.imaging.resampling import check_scaled_size
from fpfactory.imaging.resolution import Resolution, resolve_dpi
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.backend import Template
from fpfactory.storage import fetch_file

if TYPE_CHECKING:
    from torch import Tensor

_MAX_CHANNEL_COUNT = 4  # RGBA

type ImageInput = (
    np.ndarray | Tensor | Image.Image | Sample | str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
)


def describe_input(image: Any, default: str) -> str:
    """Return the name of `image` for messages: its path or key, or else `default`."""
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    if isinstance(image, Sample):
        return f"sample {image.key}"
    return default


def check_image_collection(images: Any) -> None:
    """Raise `FactoryError` if `images` is one print. Several kinds of print are iterable."""
    is_single_print = isinstance(images, str | bytes | bytearray | memoryview | Sample | Template | io.IOBase)
    shape = getattr(images, "shape", None)
    is_single_array = shape is not None and (len(shape) < 3 or (len(shape) == 3 and shape[2] <= _MAX_CHANNEL_COUNT))
    if is_single_print or is_single_array or not isinstance(images, Iterable):
        raise FactoryError(f"the impressions to enroll are one {type(images).__name__}: give a list of prints")


def _decode_input(image: Any) -> DecodedImage:
    if isinstance(image, str | os.PathLike):
        with fetch_file(os.fspath(image)) as path:
            return decode_image(path)
    if isinstance(image, bytes | bytearray | memoryview):
        return decode_image(io.BytesIO(image))
    if isinstance(image, io.TextIOBase):
        raise UnusableImageError("it is a file in text mode: open it with mode 'rb'")
    if isinstance(image, Image.Image) or hasattr(image, "read"):
        return decode_image(image)
    return DecodedImage(convert_array(image.image if isinstance(image, Sample) else image), None)


def load_print(image: ImageInput, dpi: float | None) -> tuple[Uint8Image, Resolution]:
    """Return the grey pixels and the resolution of `image`, or raise `UnusableImageError`."""
    if isinstance(image, Sample) and dpi is None:
        dpi = image.dpi
    pixels, tag = _decode_input(image)
    resolution = resolve_dpi(pixels, dpi, tag)
    check_scaled_size(pixels, resolution.dpi)
    return pixels, resolution
