"""Pores and creases, real against generated: `python -m benchmarks.quality.skin DIRECTORY...`

Each directory holds the image files of one sensor, at 500 dpi. The same detectors run on them and on generated prints.
"""

import argparse
import math
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from scipy import ndimage, spatial

from fpfactory import Synthesizer

_SEED = 9003
_PRINT_COUNT = 40
_CONTRAST_SIGMA_PX = 8
_MIN_CONTRAST_FRACTION = 0.5  # of the print's strong contrast
_EDGE_MARGIN_PX = 10

_PORE_SIGMA_PX = 1.0
_MIN_PORE_CURVATURE = 0.22  # in every direction, in local standard deviations per squared pixel
_RIDGE_SIGMA_PX = 2.0
_MAX_PORE_SPACING_PX = 16  # a longer gap has an undetected pore in it
_MAX_ROW_OFFSET_PX = 2.5

_CREASE_ANGLES_DEGREES = range(-30, 31, 5)
_CREASE_KERNEL_PX = 41
_MIN_CREASE_BRIGHTNESS = 0.62  # in local standard deviations
_MIN_CROSSING_ANGLE = math.radians(30)  # a line that is closer to the ridges' orientation may be a valley
_MIN_CREASE_AREA_PX = 15


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _normalize_print(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the image with unit local variance, the ridge orientation in radians, and the mask of clear ridges."""
    detail = pixels.astype(np.float32) - _blur_image(pixels.astype(np.float32), _CONTRAST_SIGMA_PX)
    contrast = np.sqrt(_blur_image(detail**2, _CONTRAST_SIGMA_PX)) + 1
    mask = ndimage.binary_fill_holes(contrast > _MIN_CONTRAST_FRACTION * np.quantile(contrast, 0.9))
    dy, dx = np.gradient(_blur_image(detail, 1))
    doubled = [_blur_image(product, _CONTRAST_SIGMA_PX) for product in (2 * dx * dy, dx**2 - dy**2)]
    orientation = np.arctan2(*doubled) / 2 + math.pi / 2
    return detail / contrast, orientation, ndimage.binary_erosion(mask, iterations=_EDGE_MARGIN_PX)


def measure_pore_spacings(image: np.ndarray, orientation: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return, for each pore, the distance to the next one along its ridge, or infinity if none is near."""
    xx, xy, yy = (ndimage.gaussian_filter(image, _PORE_SIGMA_PX, order) for order in ((0, 2), (1, 1), (2, 0)))
    curvature = -(xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)
    is_peak = (curvature == ndimage.maximum_filter(curvature, 5)) & (curvature > _MIN_PORE_CURVATURE)
    rows, columns = np.nonzero(is_peak & mask & (_blur_image(image, _RIDGE_SIGMA_PX) < 0))
    tree = spatial.KDTree(np.stack([columns, rows], axis=1))
    pairs = tree.query_pairs(_MAX_PORE_SPACING_PX, output_type="ndarray")
    first, second = np.concatenate([pairs, pairs[:, ::-1]]).T
    positions = columns + 1j * rows
    offsets = (positions[second] - positions[first]) * np.exp(-1j * orientation[rows, columns][first])
    is_next = (offsets.real > _MAX_ROW_OFFSET_PX) & (np.abs(offsets.imag) < _MAX_ROW_OFFSET_PX)
    spacings = np.full(len(rows), np.inf)
    np.minimum.at(spacings, first[is_next], np.abs(offsets[is_next]))
    return spacings


def count_creases(image: np.ndarray, orientation: np.ndarray, mask: np.ndarray) -> int:
    """Count the light, nearly horizontal lines that cross ridges."""
    y, x = np.mgrid[:_CREASE_KERNEL_PX, :_CREASE_KERNEL_PX] - _CREASE_KERNEL_PX // 2
    is_crease = np.zeros_like(mask)
    for angle in map(math.radians, _CREASE_ANGLES_DEGREES):
        kernel = (1 - np.abs(y * math.cos(angle) - x * math.sin(angle))).clip(min=0)
        is_light = cv2.filter2D(image, -1, kernel / kernel.sum()) > _MIN_CREASE_BRIGHTNESS
        is_crease |= is_light & (np.abs(np.sin(orientation - angle)) > math.sin(_MIN_CROSSING_ANGLE))
    labels, _ = ndimage.label(is_crease & mask, np.ones((3, 3)))
    return int((np.bincount(labels.ravel())[1:] >= _MIN_CREASE_AREA_PX).sum())


def report_prints(name: str, prints: Iterable[np.ndarray]) -> None:
    normalized_prints = [_normalize_print(pixels) for pixels in prints]
    spacings = np.concatenate([measure_pore_spacings(*maps) for maps in normalized_prints])
    is_in_row = np.isfinite(spacings)
    crease_counts = [count_creases(*maps) for maps in normalized_prints]
    print(
        f"{name}: {len(spacings) / len(normalized_prints):.0f} pores a print, {is_in_row.mean():.0%} in a row, "
        f"spacing quartiles {np.quantile(spacings[is_in_row], [0.25, 0.5, 0.75]).round(1)} px; "
        f"creases: mean {np.mean(crease_counts):.1f}, median {np.median(crease_counts):.0f}, max {max(crease_counts)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="*")
    parser.add_argument("--generator", default="procedural", help="the generator to compare with")
    arguments = parser.parse_args()
    for directory in arguments.directories:
        paths = sorted(path for path in directory.iterdir() if path.suffix in Image.registered_extensions())
        paths = paths[:: math.ceil(len(paths) / _PRINT_COUNT)]
        report_prints(directory.name, (np.array(Image.open(path).convert("L")) for path in paths))
    synthesizer = Synthesizer(generators=arguments.generator, seed=_SEED, impressions=1, hardship=0)
    report_prints(arguments.generator, (sample.image for sample in synthesizer.fingers(range(_PRINT_COUNT))))


if __name__ == "__main__":
    main()
