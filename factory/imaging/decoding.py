"""Decoding the image files that users supply."""

import functools
import io
import math
import re
import warnings
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from fpfactory.core.errors import FactoryError, import_extra
from fpfactory.imaging.grayscale import to_grayscale
from fpfactory.imaging.resolution import DpiTag, resolve_dpi
from fpfactory.imaging.types import Uint8Image

MAX_IMAGE_PIXELS = 40_000_000
# Icons, formats that Pillow identifies but cannot decode, and PostScript, which it would execute with Ghostscript.
_EXCLUDED_FORMATS = {"BUFR", "CUR", "EPS", "GRIB", "HDF5", "ICNS", "ICO", "MPEG", "WMF"}
_SINGLE_PAGE_FORMATS = ("MPO", "PSD")  # frames after the first are previews or layers


class UnusableImageError(FactoryError):
    """One image cannot be used. The message is the reason, and does not name the file."""


class DecodedImage(NamedTuple):
    """The grey pixels and the resolution tag of an image."""

    pixels: Uint8Image
    dpi_tag: DpiTag | None  # as the file states it; `resolve_dpi` decides whether it is used


@functools.cache
def get_image_formats() -> dict[str, str]:
    """Return Pillow's name for each supported format, by file extension."""
    registered = Image.registered_extensions().items()
    formats = {suffix: name for suffix, name in registered if name in Image.OPEN and name not in _EXCLUDED_FORMATS}
    return formats | {".wsq": "WSQ"}


def _check_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError


def _read_wsq(file: IO[bytes]) -> DecodedImage:
    """Decode a WSQ file. The plug-in's loader fails with Pillow 13, and ignores the PPI in the NIST_COM comment."""
    import_extra("wsq", "wsq")
    content = file.read()
    with Image.open(io.BytesIO(content), formats=["WSQ"]) as header:
        _check_pixel_count(header)
    ppi_match = re.search(rb"NIST_COM[ -~\s]*?\nPPI ([1-9]\d{1,3})", content)
    tag = (int(ppi_match[1]), int(ppi_match[1])) if ppi_match else None
    return DecodedImage(np.array(Image.frombytes("L", header.size, content, "wsq")), tag)


def _convert_pillow_image(image: Image.Image) -> DecodedImage:
    _check_pixel_count(image)
    x_dpi, y_dpi = map(float, image.info.get("dpi", (0, 0)))
    has_tag = 1 < x_dpi < math.inf and 1 < y_dpi < math.inf  # Pillow gives 1 for a TIFF without a resolution
    tiff_tags = dict(getattr(image, "tag_v2", {}))
    return DecodedImage(to_grayscale(ImageOps.exif_transpose(image), tiff_tags), (x_dpi, y_dpi) if has_tag else None)


def _read_file(file: IO[bytes]) -> DecodedImage:
    if not (hasattr(file, "seekable") and file.seekable()):
        file = io.BytesIO(file.read())
    file.seek(0)
    is_wsq = file.read(2) == b"\xff\xa0"
    file.seek(0)
    if is_wsq:
        return _read_wsq(file)
    pillow_formats = set(get_image_formats().values()) - {"WSQ"}
    with Image.open(file, formats=[name for name in Image.ID if name in pillow_formats]) as image:
        if getattr(image, "n_frames", 1) > 1 and image.format not in _SINGLE_PAGE_FORMATS:
            raise UnusableImageError("it holds several pages: save each as a file")
        return _convert_pillow_image(image)


def decode_image(source: Path | IO[bytes] | Image.Image) -> DecodedImage:
    """Decode an image to 8-bit grey.

    Args:
        source: A path, a binary file object or a Pillow image.

    Returns:
        The pixels and the dpi tag.

    Raises:
        UnusableImageError: `source` is unreadable, damaged, too large or has several pages.
        FactoryError: `source` is a WSQ file, and the `wsq` extra is not installed.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(source, Image.Image):
                return _convert_pillow_image(source)
            if not isinstance(source, Path):
                return _read_file(source)
            with source.open("rb") as file:
                return _read_file(file)
    except FactoryError:
        raise
    except Image.DecompressionBombError:
        raise UnusableImageError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UnusableImageError("it is not an image, or its header is damaged") from None
    except Exception as error:  # each decoder raises different exception types for a damaged file
        raise UnusableImageError(f"it cannot be read ({getattr(error, 'strerror', None) or error})") from None


def read_image(path: Path) -> tuple[Uint8Image, float | None]:
    """Return the grey pixels, and the dpi of the file's tag if `resolve_dpi` accepts it."""
    pixels, tag = decode_image(path)
    resolution = resolve_dpi(pixels, None, tag)
    return pixels, None if resolution.is_assumed else resolution.dpi
