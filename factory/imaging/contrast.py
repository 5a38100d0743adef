"""Block contrast, and locating a print by it."""

import numpy as np

from fpfactory.imaging.types import Uint8Image

CONTRAST_BLOCK_PIXELS = 16  # pixels at 500 dpi: a block holds a ridge and a valley


def compute_block_contrast(pixels: Uint8Image, block_size: int) -> np.ndarray:
    """Return the standard deviation of each complete square block of `pixels`, as [rows, columns]."""
    row_count = pixels.shape[0] // block_size
    column_count = pixels.shape[1] // block_size
    width = column_count * block_size
    strips = pixels[: row_count * block_size, :width].reshape(row_count, block_size, width)

    def sum_blocks(values: np.ndarray) -> np.ndarray:
        column_sums = values.sum(axis=1, dtype=np.uint32)
        return column_sums.reshape(row_count, column_count, block_size).sum(axis=2, dtype=np.int64)

    sums = sum_blocks(strips)
    square_sums = sum_blocks(np.square(strips, dtype=np.uint16))
    return np.sqrt(square_sums * block_size**2 - sums**2) / block_size**2


def compute_ridge_presence(pixels: Uint8Image, dpi: float) -> tuple[np.ndarray, int]:
    """Return each block's ridge presence from 0 to 1, relative to the image's contrast, and the block size."""
    block_size = max(4, round(CONTRAST_BLOCK_PIXELS * dpi / 500))
    contrast = compute_block_contrast(pixels, block_size)
    if min(contrast.shape) >= 2:
        reference_contrast = np.quantile(contrast, 0.95)
        if reference_contrast > 0:
            return np.clip(contrast / reference_contrast * 4 - 1, 0, 1), block_size
    return np.zeros_like(contrast), block_size


def compute_contrast_centroid(pixels: Uint8Image, dpi: float) -> tuple[float, float]:
    """Return the centroid (y, x) of the ridge presence in pixels, or the image centre if there is none."""
    presence, block_size = compute_ridge_presence(pixels, dpi)
    if not presence.any():
        return pixels.shape[0] / 2, pixels.shape[1] / 2
    rows, columns = np.indices(presence.shape)
    y = float(np.average(rows + 0.5, weights=presence)) * block_size
    x = float(np.average(columns + 0.5, weights=presence)) * block_size
    return y, x
