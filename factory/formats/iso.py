"""Minutiae templates in ISO/IEC 19794-2:2005, and in nbis-py's variant of it."""

import math
import struct

from fpfactory.core.frame import FrameSize
from fpfactory.models.common.minutiae import Minutiae

MAX_TEMPLATE_MINUTIA_COUNT = 255
_FORMAT_AND_VERSION = b"FMR\0 20\0"
_COMMON_HEADER = struct.Struct(">8sIHHH")  # format and version, total length, capture device, width, height
_ENDING_TYPE = 1
_BIFURCATION_TYPE = 2
_PLAIN_IMPRESSION_TYPE = 0  # both are live-scan; the 2005 edition has no type for latent prints
_ROLLED_IMPRESSION_TYPE = 1
_QUALITY = 100
_CM_PER_INCH = 2.54
_MIN_PIXELS_PER_CM = 99  # readers that validate a template reject a lower resolution
_RESCALED_DPI = 500
_NBIS_MIN_TEMPLATE_BYTES = 28
_NBIS_HEADER_BYTES = 26


def get_template_dpi(image_dpi: int) -> int:
    """Return the resolution of the coordinates in the ISO template of an image at `image_dpi`."""
    return image_dpi if round(image_dpi / _CM_PER_INCH) >= _MIN_PIXELS_PER_CM else _RESCALED_DPI


def _scale_coordinate(coordinate: float, scale: float) -> int:
    """Scale `coordinate`, whose origin is the centre of the first pixel at both resolutions."""
    return max(0, round(coordinate * scale + (scale - 1) / 2))


def _pack_minutiae(minutiae: Minutiae, scale: float = 1) -> list[bytes]:
    """Return a 6-byte record for each of the first `MAX_TEMPLATE_MINUTIA_COUNT` minutiae."""
    minutiae = minutiae[:MAX_TEMPLATE_MINUTIA_COUNT]
    rows = zip(minutiae.positions.tolist(), minutiae.angles.tolist(), minutiae.is_ending.tolist(), strict=True)
    return [
        struct.pack(
            ">HHBB",
            (_ENDING_TYPE if is_ending else _BIFURCATION_TYPE) << 14 | _scale_coordinate(x, scale),
            _scale_coordinate(y, scale),
            round(angle * 256 / 360) % 256,
            _QUALITY,
        )
        for (x, y), angle, is_ending in rows
    ]


def _add_common_header(body: bytes, frame: FrameSize, scale: float = 1) -> bytes:
    width = math.ceil(frame.width * scale)
    height = math.ceil(frame.height * scale)
    return _COMMON_HEADER.pack(_FORMAT_AND_VERSION, _COMMON_HEADER.size + len(body), 0, width, height) + body


def encode_iso_template(
    minutiae: Minutiae, frame: FrameSize, dpi: int, finger_position: int = 0, is_rolled: bool = False
) -> bytes:
    """Encode an ISO/IEC 19794-2:2005 template with one view and no extended data.

    Args:
        minutiae: in descending order of priority, since only the first `MAX_TEMPLATE_MINUTIA_COUNT` are stored.
        frame: the size of the image.
        dpi: the resolution of the image. Coordinates are rescaled to `get_template_dpi(dpi)`.
        finger_position: the standard's finger code from 1 to 10, or 0 if it is unknown.
        is_rolled: whether the impression is rolled instead of plain.

    Returns:
        The template.
    """
    template_dpi = get_template_dpi(dpi)
    scale = template_dpi / dpi
    records = _pack_minutiae(minutiae, scale)
    pixels_per_cm = round(template_dpi / _CM_PER_INCH)
    impression_type = _ROLLED_IMPRESSION_TYPE if is_rolled else _PLAIN_IMPRESSION_TYPE
    resolution_header = struct.pack(">HHBB", pixels_per_cm, pixels_per_cm, 1, 0)  # then the view count, and reserved
    view_header = struct.pack(">BBBB", finger_position, impression_type, _QUALITY, len(records))
    extended_data_length = bytes(2)
    return _add_common_header(resolution_header + view_header + b"".join(records) + extended_data_length, frame, scale)


def encode_nbis_template(minutiae: Minutiae, frame: FrameSize) -> bytes:
    """Encode a template in nbis-py's layout. Its headers are two bytes short, so it misreads a conforming template.

    Args:
        minutiae: as for `encode_iso_template`.
        frame: the size of the image.

    Returns:
        The template.
    """
    records = _pack_minutiae(minutiae)
    padded_records = b"".join(records).ljust(_NBIS_MIN_TEMPLATE_BYTES - _NBIS_HEADER_BYTES, b"\0")
    return _add_common_header(bytes(7) + bytes([len(records)]) + padded_records, frame)
