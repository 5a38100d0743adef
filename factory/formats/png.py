"""A codec for grey PNGs. With the "Up" filter and ISA-L's deflate, it is several times as fast as any library tried."""

import io
import itertools
import struct

import numpy as np
from isal import isal_zlib
from PIL import Image

from fpfactory.imaging.types import Uint8Image

_UP_FILTER = 2
_BAND_ROW_COUNT = 16
_DATA_OFFSET = 62  # after the signature, IHDR, pHYs, and the length and type of IDAT


def _pack_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", isal_zlib.crc32(chunk_type + data))


_END_CHUNK = _pack_chunk(b"IEND", b"")


def _pack_header(width: int, height: int) -> bytes:
    return b"\x89PNG\r\n\x1a\n" + _pack_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))


def encode_png(pixels: Uint8Image, dpi: float) -> bytes:
    """Encode `pixels` [height, width] as an 8-bit grey PNG whose pHYs chunk states `dpi`."""
    height, width = pixels.shape
    scanlines = np.empty((height, 1 + width), np.uint8)
    scanlines[:, 0] = _UP_FILTER
    scanlines[0, 1:] = pixels[0]
    np.subtract(pixels[1:], pixels[:-1], out=scanlines[1:, 1:])
    pixels_per_metre = round(dpi / 0.0254)
    resolution_chunk = _pack_chunk(b"pHYs", struct.pack(">IIB", pixels_per_metre, pixels_per_metre, 1))
    data_chunk = _pack_chunk(b"IDAT", isal_zlib.compress(scanlines.data, 1))
    return b"".join([_pack_header(width, height), resolution_chunk, data_chunk, _END_CHUNK])


def _invert_up_filter(differences: Uint8Image) -> Uint8Image:
    """Return the cumulative sum of `differences` along axis 0, modulo 256.

    NumPy's `cumsum` is slow along that axis, but block addition is fast: so sum within bands, then carry between them.
    """
    height, width = differences.shape
    if padding := -height % _BAND_ROW_COUNT:
        differences = np.concatenate([differences, np.zeros((padding, width), np.uint8)])
    rows = differences.reshape(-1, _BAND_ROW_COUNT, width).transpose(1, 0, 2).copy()  # [row in band, band, width]
    for previous_row, row in itertools.pairwise(rows):
        row += previous_row
    rows[:, 1:] += np.cumsum(rows[-1, :-1], axis=0, dtype=np.uint8)
    return rows.transpose(1, 0, 2).reshape(-1, width)[:height]


def _decode_fast_path(content: bytes) -> Uint8Image | None:
    """Decode a file in the layout that `encode_png` writes. Return None for any other PNG."""
    width, height, data_length, chunk_type = struct.unpack_from(">16xII30xI4s", content)
    data_end = _DATA_OFFSET + data_length
    has_header = content.startswith(_pack_header(width, height))
    if chunk_type != b"IDAT" or not has_header or content[data_end + 4 :] != _END_CHUNK:
        return None
    inflated = isal_zlib.decompress(memoryview(content)[_DATA_OFFSET:data_end], bufsize=height * (1 + width))
    scanlines = np.frombuffer(inflated, np.uint8).reshape(height, 1 + width)
    return _invert_up_filter(scanlines[:, 1:]) if (scanlines[:, 0] == _UP_FILTER).all() else None


def decode_png(content: bytes) -> Uint8Image:
    """Return the pixels of a PNG. Pillow decodes the files that `encode_png` did not write."""
    pixels = _decode_fast_path(content)
    return np.array(Image.open(io.BytesIO(content), formats=["PNG"])) if pixels is None else pixels


def verify_png(content: bytes) -> None:
    """Raise OSError, SyntaxError or ValueError unless every chunk of `content` is intact."""
    Image.open(io.BytesIO(content), formats=["PNG"]).verify()
    if not content.endswith(_END_CHUNK):
        raise ValueError("the last chunk is damaged")


def tile_images(images: Uint8Image) -> Uint8Image:
    """Tile `images` [rows, columns, H, W] into one image [rows × H, columns × W]."""
    return np.concatenate(np.concatenate(images, axis=1), axis=1)
