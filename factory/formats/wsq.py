"""The WSQ encoder. `imaging.images` decodes WSQ along with the other image formats."""

from fpfactory.core.errors import import_extra
from fpfactory.imaging.types import Uint8Image

MIN_SIDE_PX = 81  # measured: at 80 or less, the decoded image has 2 to 60 times the error
_BITS_PER_PIXEL = 0.75  # the customary 15:1 compression
_START_MARKER = b"\xff\xa0"
_COMMENT_MARKER = b"\xff\xa8"


def _build_nist_comment(width: int, height: int, dpi: int) -> bytes:
    fields = [
        f"PIX_WIDTH {width}",
        f"PIX_HEIGHT {height}",
        "PIX_DEPTH 8",
        f"PPI {dpi}",
        "LOSSY 1",
        "COLORSPACE GRAY",
        "COMPRESSION WSQ",
        f"WSQ_BITRATE {_BITS_PER_PIXEL}",
    ]
    text = "\n".join([f"NIST_COM {1 + len(fields)}", *fields]).encode()
    return _COMMENT_MARKER + (len(text) + 2).to_bytes(2) + text


def encode_wsq(pixels: Uint8Image, dpi: int) -> bytes:
    """Compress a grey image.

    Args:
        pixels: [H, W]. The codec corrupts an image with a side under `MIN_SIDE_PX`.
        dpi: the resolution. It is stored in the NIST_COM comment, where NBIS reads it.

    Returns:
        The contents of the WSQ file.

    Raises:
        FactoryError: the `wsq` extra is not installed.
    """
    codec = import_extra("wsq.WsqImagePlugin", "wsq")._wsq
    height, width = pixels.shape
    body: bytes = codec.compress(pixels.tobytes(), height, width, _BITS_PER_PIXEL).removeprefix(_START_MARKER)
    while body.startswith(_COMMENT_MARKER):  # drop the codec's own comments
        body = body[2 + int.from_bytes(body[2:4]) :]
    return _START_MARKER + _build_nist_comment(width, height, dpi) + body
