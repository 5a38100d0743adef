"""Conversion of any Pillow image to 8-bit grey, preserving the contrast of its print."""

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from fpfactory.imaging.types import Uint8Image

_STANDARD_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_OUTLIER_FRACTION = 0.001  # of the pixels, at each end of the range: they may be dead or hot
_MIN_CONTRAST_RATIO = 0.75  # relative to the maximum available contrast
_MIN_PAPER_LEVEL = 64  # an 8-bit image that stays below it uses fewer bits
_TIFF_WHITE_IS_ZERO = 0  # a value of PHOTOMETRIC_INTERPRETATION
_TIFF_SIGNED_INTEGER = 2  # a value of SAMPLEFORMAT


def _scale_to_uint8(values: np.ndarray, black: float, white: float) -> Uint8Image:
    return np.rint((values.clip(black, white) - black) * (255 / (white - black))).astype(np.uint8)


def _is_upscaled_uint8(values: np.ndarray, white: int) -> bool:
    """Return whether `values` are 8-bit values that were multiplied or bit-shifted to the range 0 to `white`."""
    step = white / 255
    tolerance = 0.5 if white > 255 else 1e-5
    if np.abs(values - np.rint(values / step) * step).max() <= tolerance:
        return True
    return white > 255 and not (values % ((white + 1) // 256)).any()


def _normalize_range(values: np.ndarray) -> Uint8Image:
    """Convert `values` to 8 bits.

    Files do not state their value range. An image that fills a standard range keeps its tones; others are stretched.
    """
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return np.zeros(values.shape, np.uint8)
    values = np.where(is_finite, values, values[is_finite].max())
    black, white = np.quantile(values, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], method="nearest")
    if black == white:
        black = values.min()
        white = values.max()
    standard_white = next((level for level in _STANDARD_WHITE_LEVELS if white <= level), None)
    if standard_white and black >= 0 and white * 255 / standard_white >= _MIN_PAPER_LEVEL:
        sampled_rows = values[:: max(1, len(values) // 256)].clip(0, standard_white)
        if white - black >= _MIN_CONTRAST_RATIO * standard_white or _is_upscaled_uint8(sampled_rows, standard_white):
            return _scale_to_uint8(values, 0, standard_white)
    return _scale_to_uint8(values, black, white) if white > black else np.zeros(values.shape, np.uint8)


def _remove_alpha(image: Image.Image) -> Image.Image:
    """Composite `image` on white, unless that would reduce the contrast of the print."""
    image = image.convert("RGBA")
    alpha = np.array(image.getchannel("A"))
    if alpha.min() == alpha.max():
        return image.convert("RGB")
    if np.array(image.convert("L"))[alpha > 0].min() > 255 - _MIN_PAPER_LEVEL and len(np.unique(alpha)) > 2:
        return Image.fromarray(255 - alpha)  # white ridges for a dark background: alpha holds the print
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _sum_gradients(pixels: Uint8Image) -> float:
    """Return the sum of the absolute horizontal gradients in every eighth row."""
    return float(np.abs(np.diff(pixels[::8].astype(np.int16))).sum())


def _convert_colour_image(image: Image.Image) -> Uint8Image:
    """Return the luma, or one channel if that has much more ridge contrast, as with coloured ink or light."""
    image = image.convert("RGB")
    luma = np.array(image.convert("L"))
    best_channel = max(map(np.array, image.split()), key=_sum_gradients)
    return luma if _sum_gradients(luma) >= _MIN_CONTRAST_RATIO * _sum_gradients(best_channel) else best_channel


def to_grayscale(image: Image.Image, tiff_tags: dict) -> Uint8Image:
    """Convert an image of any mode to 8-bit grey.

    Args:
        image: The decoded image.
        tiff_tags: Its TIFF tags, or an empty dict. Pillow does not always apply their signedness and polarity.

    Returns:
        The pixels, [height, width].
    """
    is_signed = _TIFF_SIGNED_INTEGER in tiff_tags.get(SAMPLEFORMAT, ())
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "I" and tiff_tags.get(BITSPERSAMPLE) == (32,) and not is_signed:
            values = values.view(np.uint32)
        pixels = _normalize_range(values.astype(np.float64))
        return 255 - pixels if tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO else pixels
    if image.has_transparency_data:
        image = _remove_alpha(image)
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    is_grey = image.mode in ("1", "L", "P") and (palette == palette[:, :1]).all()
    pixels = np.array(image.convert("L")) if is_grey else _convert_colour_image(image)
    if is_signed:
        pixels ^= 128
    return _normalize_range(pixels.astype(np.float64)) if pixels.max() < _MIN_PAPER_LEVEL else pixels
