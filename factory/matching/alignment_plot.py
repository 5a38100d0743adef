"""The picture of two aligned prints and their correspondences."""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from fpfactory.imaging.contrast import compute_ridge_presence
from fpfactory.imaging.types import Uint8Image
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.recognition.keypoints import KeypointMatch

_MARGIN_PX = 12
_HEADER_PX = 30
_FONT_SIZE_PX = 15
_MIN_PANEL_WIDTH_PX = 300  # fits the titles
_POINT_RADIUS_PX = 4
_MAX_LINE_COUNT = 12  # more lines would hide the ridges


def _compute_bounds(positions: np.ndarray) -> tuple[complex, tuple[int, int]]:
    """Return the top left corner and the size of a panel that contains the complex `positions`."""
    width = max(math.ceil(np.ptp(positions.real)), _MIN_PANEL_WIDTH_PX)
    left = (positions.real.min() + positions.real.max() - width) / 2
    return complex(round(left), round(positions.imag.min())), (width, math.ceil(np.ptp(positions.imag)))


def _find_ridge_corners(pixels: Uint8Image) -> np.ndarray:
    """Return the complex corners of the blocks with ridges and a margin, or those of the image if it has none."""
    presence, block_size = compute_ridge_presence(pixels, REFERENCE_DPI)
    rows, columns = np.nonzero(presence)
    if not len(rows):
        height, width = pixels.shape
        return np.array([0, width, 1j * height, width + 1j * height])
    return np.add.outer(columns + 1j * rows, [-1 - 1j, 2 - 1j, -1 + 2j, 2 + 2j]).ravel() * block_size


def _warp_image(pixels: Uint8Image, size: tuple[int, int], factor: complex, shift: complex) -> Image.Image:
    """Return the image whose pixel at p is that of `pixels` at `factor * p + shift`, with full contrast."""
    shift += (1 - factor) * (0.5 + 0.5j)  # Pillow's origin is the corner of the first pixel
    coefficients = (factor.real, -factor.imag, shift.real, factor.imag, factor.real, shift.imag)
    image = ImageOps.autocontrast(Image.fromarray(pixels), cutoff=1)
    return image.transform(size, Image.Transform.AFFINE, coefficients, Image.Resampling.BICUBIC, fillcolor=255)


def _draw_correspondences(canvas: ImageDraw.ImageDraw, starts: np.ndarray, ends: np.ndarray) -> None:
    """Mark each pair of complex positions in one colour, and join an even sample of the pairs."""
    line_stride = max(1, math.ceil(len(starts) / _MAX_LINE_COUNT))
    for rank, index in enumerate(np.argsort(starts.imag, kind="stable")):
        colour = f"hsv({round(300 * rank / len(starts))}, 100%, 100%)"
        points = [(float(position.real), float(position.imag)) for position in (starts[index], ends[index])]
        if rank % line_stride == 0:
            canvas.line(points, colour)
        for point in points:
            canvas.circle(point, _POINT_RADIUS_PX, colour, "black")


def draw_alignment(
    first: Uint8Image, second: Uint8Image, match: KeypointMatch, rotation: complex, shift: complex
) -> Image.Image:
    """Draw three panels: `first`, `second` in the frame of `first`, and their overlay.

    Args:
        first: a print at 500 dpi.
        second: another.
        match: their correspondences.
        rotation: with `shift`, maps a position p of `first` to `rotation * p + shift` in `second`.
        shift: see `rotation`.

    Returns:
        An RGB image.
    """
    second_positions = (np.append(_find_ridge_corners(second), match.second_positions) - shift) / rotation
    origin, size = _compute_bounds(
        np.concatenate([_find_ridge_corners(first), match.first_positions, second_positions])
    )
    first_panel = _warp_image(first, size, 1, origin)
    second_panel = _warp_image(second, size, rotation, rotation * origin + shift)
    panels = {
        f"First: score {match.score:.3g}, {len(match.similarities)} correspondences": first_panel,
        "Second, aligned with the first": second_panel,
        "Overlay: first red, second cyan": Image.merge("RGB", (second_panel, first_panel, first_panel)),
    }
    panel_stride = size[0] + _MARGIN_PX
    picture = Image.new("RGB", (len(panels) * panel_stride + _MARGIN_PX, _HEADER_PX + size[1] + _MARGIN_PX), "white")
    canvas = ImageDraw.Draw(picture)
    for index, (title, panel) in enumerate(panels.items()):
        left = _MARGIN_PX + index * panel_stride
        picture.paste(panel, (left, _HEADER_PX))
        canvas.text((left + size[0] / 2, _HEADER_PX / 2), title, "black", anchor="mm", font_size=_FONT_SIZE_PX)
    offset = complex(_MARGIN_PX, _HEADER_PX) - origin
    ends = (match.second_positions - shift) / rotation + offset + panel_stride
    _draw_correspondences(canvas, match.first_positions + offset, ends)
    return picture
