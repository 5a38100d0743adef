"""Detection of a print on a scan. Ridges are waves in a known band, unlike paper, text, borders and shadows."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from fpfactory.imaging.types import Uint8Image

PointYX = tuple[float, float]  # y and x, in pixels

_DETECTION_DPI = 250
_CELL_PX = 16  # the side of a cell at `_DETECTION_DPI`
_MIN_CYCLES = 2  # per cell; the band covers ridge periods from 0.25 to 0.8 mm
_MAX_CYCLES = 6.5
_PURITY_RANGE = (0.35, 0.6)  # the fractions of a cell's power in one wave at which its clarity is 0 and 1
_MIN_AMPLITUDE = 1.5  # RMS, in grey levels
_SMALL_PRINT_RADIUS_CELLS = 3
_ROLLED_PRINT_RADIUS_CELLS = 8
_MEAN_SHIFT_ITERATION_COUNT = 3

_TAPER = np.outer(*[np.hanning(_CELL_PX + 2)[1:-1]] * 2).astype(np.float32)
_DFT_MATRIX = np.fft.fft(np.eye(_CELL_PX, dtype=np.float32))  # at this size a matrix product is faster than an FFT
_CYCLES_Y, _CYCLES_X = np.meshgrid(*[np.fft.fftfreq(_CELL_PX, 1 / _CELL_PX)] * 2, indexing="ij")
_IN_BAND = (np.hypot(_CYCLES_Y, _CYCLES_X) >= _MIN_CYCLES) & (np.hypot(_CYCLES_Y, _CYCLES_X) <= _MAX_CYCLES)
_OBLIQUE_DIRECTIONS = np.where(_CYCLES_Y * _CYCLES_X, np.exp(2j * np.arctan2(_CYCLES_Y, _CYCLES_X)), 0)


def _sum_neighbourhoods(values: np.ndarray, radius: int) -> np.ndarray:
    """Return the sum of `values` over the square of `radius` around each element, with zero padding."""
    row_band, column_band = (np.tri(side, k=radius) - np.tri(side, k=-radius - 1) for side in values.shape)
    return row_band @ values @ column_band


class RidgeCellMap(NamedTuple):
    """The ridge evidence in each square cell of a scan. The arrays are [rows, columns]."""

    clarity: np.ndarray  # from 0 to 1
    # Clarity, weighted by agreement with the neighbours' oblique direction. Lines, text and bar codes score near 0.
    oblique_coherence: np.ndarray
    cell_size: float  # in pixels of the scan

    @property
    def clear_area_mm2(self) -> float:
        """The total cell area, weighted by clarity."""
        return float(self.clarity.sum()) * (_CELL_PX * 25.4 / _DETECTION_DPI) ** 2

    def _compute_axis_coverage(self, centre: float, length: float, cell_count: int) -> np.ndarray:
        distances = np.abs((np.arange(cell_count) + 0.5) * self.cell_size - centre)
        return np.clip((length / 2 - distances) / self.cell_size + 0.5, 0, 1)

    def compute_cell_coverage(self, centre: PointYX, height: float, width: float) -> np.ndarray:
        """Return the fraction of each cell that lies in the frame of `height` × `width` pixels around `centre`."""
        row_count, column_count = self.clarity.shape
        row_coverage = self._compute_axis_coverage(centre[0], height, row_count)
        column_coverage = self._compute_axis_coverage(centre[1], width, column_count)
        return np.outer(row_coverage, column_coverage)

    def find_print_centre(self, min_density: float) -> PointYX | None:
        """Locate the clearest print.

        Args:
            min_density: The sum of `oblique_coherence` that some area of the size of a small print must reach.

        Returns:
            The centre of the print, or None if no area reaches `min_density`.
        """
        if not self.oblique_coherence.any():
            return None
        density = _sum_neighbourhoods(self.oblique_coherence, _SMALL_PRINT_RADIUS_CELLS)
        if density.max() < min_density:
            return None
        row, column = np.unravel_index(density.argmax(), density.shape)
        centre = ((row + 0.5) * self.cell_size, (column + 0.5) * self.cell_size)
        window_side = 2 * _ROLLED_PRINT_RADIUS_CELLS * self.cell_size
        cell_centres = np.indices(density.shape) + 0.5
        for _ in range(_MEAN_SHIFT_ITERATION_COUNT):
            weights = self.clarity * density * self.compute_cell_coverage(centre, window_side, window_side)
            y = float(np.average(cell_centres[0], weights=weights)) * self.cell_size
            x = float(np.average(cell_centres[1], weights=weights)) * self.cell_size
            centre = (y, x)
        return centre


def _measure_cells(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the clarity of `cells` [N, side, side], and their directions as exp(2iθ), or 0 if axis-aligned."""
    cells = (cells - (cells * _TAPER).sum(axis=(1, 2), keepdims=True) / _TAPER.sum()) * _TAPER
    power = np.abs(_DFT_MATRIX @ cells @ _DFT_MATRIX) ** 2
    peak_indices = (power * _IN_BAND).reshape(len(cells), -1).argmax(axis=1)
    peak_rows, peak_columns = np.divmod(peak_indices[:, None, None], _CELL_PX)
    offsets = np.arange(-1, 2)
    peaks = power[  # [N, 3, 3]
        np.arange(len(cells))[:, None, None],
        (peak_rows + offsets[:, None]) % _CELL_PX,
        (peak_columns + offsets) % _CELL_PX,
    ]
    wave_power = 2 * peaks.sum(axis=(1, 2))  # the spectrum of a real image is symmetric
    clarity = np.interp(wave_power / (power.sum(axis=(1, 2)) + 1e-6), _PURITY_RANGE, (0, 1))
    is_local_maximum = peaks[:, 1, 1] >= peaks.max(axis=(1, 2))  # an edge's power keeps rising towards low frequencies
    is_visible = wave_power >= _MIN_AMPLITUDE**2 * _CELL_PX**2 * (_TAPER**2).sum()
    return clarity * (is_local_maximum & is_visible), _OBLIQUE_DIRECTIONS.flat[peak_indices]


def detect_ridge_cells(pixels: Uint8Image, dpi: float) -> RidgeCellMap:
    """Measure the ridge evidence in each cell of a scan.

    Args:
        pixels: The grey scan.
        dpi: Its resolution.

    Returns:
        The map of the complete cells. It is empty if a side of the scan is shorter than a cell.
    """
    cell_size = _CELL_PX * dpi / _DETECTION_DPI
    row_count = int(pixels.shape[0] / cell_size)
    column_count = int(pixels.shape[1] / cell_size)
    grid_shape = (row_count, column_count)
    if not row_count or not column_count:
        return RidgeCellMap(np.zeros(grid_shape), np.zeros(grid_shape), cell_size)
    size = (column_count * _CELL_PX, row_count * _CELL_PX)
    box = (0, 0, column_count * cell_size, row_count * cell_size)
    resized = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BOX, box, reducing_gap=1), np.float32)
    cells = resized.reshape(row_count, _CELL_PX, column_count, _CELL_PX).swapaxes(1, 2).reshape(-1, _CELL_PX, _CELL_PX)
    clarity, directions = _measure_cells(cells)
    clarity = clarity.reshape(grid_shape)
    flow = clarity * directions.reshape(grid_shape)
    coherence = (flow.conj() * (_sum_neighbourhoods(flow, 1) - flow)).real / 8
    return RidgeCellMap(clarity, coherence.clip(0), cell_size)
