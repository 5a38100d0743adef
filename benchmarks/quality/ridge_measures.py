"""Image-based estimates of orientation, cores and ridge period, applied alike to real and generated prints."""

import csv
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from fpfactory.imaging.images import read_image, resample_and_crop
from scipy import fft, ndimage

from fpfactory import Synthesizer
from fpfactory.imaging.types import Uint8Image

FRAME_SIDE_PX = 384
_CELL_SIZE_PX = 4
_BAND_SIGMAS_PX = (1.2, 4.0)
_CONTRAST_SIGMA_PX = 8
_ORIENTATION_SIGMA_PX = 6
_CORE_SIGMA_PX = 8
_MIN_RELATIVE_CONTRAST = 0.3
_MIN_COHERENCE = 0.35
_CORE_RING_RADIUS_PX = 40
_MIN_RING_CONFIDENCE = 0.5
_PERIOD_BLOCK_PX = 48
_SPECTRUM_SIDE = 192
_PERIOD_LIMITS_PX = (5, 16)
_MIN_BLOCK_CONFIDENCE = 0.6


class LabelledPrint(NamedTuple):
    pixels: Uint8Image  # [FRAME_SIDE_PX, FRAME_SIDE_PX] at 500 dpi
    finger: str  # "SUBJECT/POSITION" of a real print, and the identity of a generated one


def load_minex_prints(labels_path: Path) -> list[LabelledPrint]:
    """Load the rows of the CSV file `labels_path` (path, subject, finger) whose subject starts with "minex"."""
    with labels_path.open() as file:
        rows = [row for row in csv.DictReader(file) if row["subject"].startswith("minex")]
    return [
        LabelledPrint(
            resample_and_crop(read_image(labels_path.parent / row["path"])[0], 500, FRAME_SIDE_PX, 500),
            f"{row['subject']}/{row['finger']}",
        )
        for row in rows
    ]


def generate_prints(finger_count: int, seed: int) -> list[LabelledPrint]:
    """Render one impression of each finger with the default settings."""
    samples = Synthesizer(seed=seed, impressions=1, size=FRAME_SIDE_PX).fingers(range(finger_count))
    return [LabelledPrint(sample.image, str(sample.identity)) for sample in samples]


class OrientationEstimate(NamedTuple):
    phasors: np.ndarray  # complex cells; the angle is twice the ridge orientation, and the magnitude the coherence
    confidence: np.ndarray  # cells from 0 to 1, and 0 outside the ridge area

    def sample_phasors(self, points: np.ndarray) -> np.ndarray:
        """Return unit phasors at `points`, which are x + iy in pixels."""
        return np.exp(1j * np.angle(_sample_cells(self.phasors, points)))

    def sample_confidence(self, points: np.ndarray) -> np.ndarray:
        return _sample_cells(self.confidence, points)


def _sample_cells(cells: np.ndarray, points: np.ndarray) -> np.ndarray:
    return ndimage.map_coordinates(cells, np.stack([points.imag, points.real]) / _CELL_SIZE_PX - 0.5, order=1)


def _average_cells(values: np.ndarray, sigma_px: float) -> np.ndarray:
    cells = cv2.resize(values, None, fx=1 / _CELL_SIZE_PX, fy=1 / _CELL_SIZE_PX, interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(cells, (0, 0), sigma_px / _CELL_SIZE_PX)


def estimate_orientation(pixels: Uint8Image) -> OrientationEstimate:
    """Compute the structure tensor of the band-passed `pixels`."""
    fine, coarse = (cv2.GaussianBlur(pixels.astype(np.float32), (0, 0), sigma) for sigma in _BAND_SIGMAS_PX)
    dx = cv2.Scharr(fine - coarse, -1, 1, 0)
    dy = cv2.Scharr(fine - coarse, -1, 0, 1)
    energy = _average_cells(dx * dx + dy * dy, _ORIENTATION_SIGMA_PX) + 1e-3
    real = _average_cells(dy * dy - dx * dx, _ORIENTATION_SIGMA_PX)
    imaginary = _average_cells(-2 * dx * dy, _ORIENTATION_SIGMA_PX)
    phasors = (real + 1j * imaginary) / energy
    coherence = ndimage.gaussian_filter(abs(phasors), _CONTRAST_SIGMA_PX / _CELL_SIZE_PX)
    has_ridges = (energy > _MIN_RELATIVE_CONTRAST**2 * np.quantile(energy, 0.85)) & (coherence > _MIN_COHERENCE)
    interior = ndimage.binary_erosion(ndimage.binary_fill_holes(has_ridges), iterations=3)
    return OrientationEstimate(phasors, coherence * interior)


def find_cores(estimate: OrientationEstimate) -> np.ndarray:
    """Return x + iy of each core that reliable ridges surround, from the top down, by the Poincaré index."""
    cells = ndimage.gaussian_filter(estimate.phasors, _CORE_SIGMA_PX / _CELL_SIZE_PX)
    corners = np.stack([cells[:-1, :-1], cells[:-1, 1:], cells[1:, 1:], cells[1:, :-1]])
    poincare_index = np.rint(np.angle(np.roll(corners, -1, 0) * corners.conj()).sum(0) / (2 * np.pi))
    cores = (np.argwhere(poincare_index > 0) + 1) @ np.array([1j, 1]) * _CELL_SIZE_PX
    ring = _CORE_RING_RADIUS_PX * np.exp(2j * np.pi * np.arange(16) / 16)
    confidence = estimate.sample_confidence(cores[:, None] + ring)
    return cores[(confidence.mean(1) > _MIN_RING_CONFIDENCE) & (confidence.min(1) > 0)]


def measure_block_periods(pixels: Uint8Image, estimate: OrientationEstimate) -> np.ndarray:
    """Return the period in pixels at the spectral peak of each 48 px block, and NaN for unreliable blocks."""
    block_count = FRAME_SIDE_PX // _PERIOD_BLOCK_PX
    cell_count = _PERIOD_BLOCK_PX // _CELL_SIZE_PX
    confidence = estimate.confidence.reshape(block_count, cell_count, block_count, cell_count)
    is_reliable = (confidence.mean((1, 3)) > _MIN_BLOCK_CONFIDENCE) & (confidence.min((1, 3)) > 0)
    blocks = pixels.reshape(block_count, _PERIOD_BLOCK_PX, block_count, -1).swapaxes(1, 2)[is_reliable]
    taper = np.hanning(_PERIOD_BLOCK_PX)
    windowed = ((blocks - blocks.mean((1, 2), keepdims=True)) * np.outer(taper, taper)).astype(np.float32)
    frequencies = np.hypot(fft.fftfreq(_SPECTRUM_SIDE)[:, None], fft.rfftfreq(_SPECTRUM_SIDE))
    is_in_band = (frequencies < 1 / _PERIOD_LIMITS_PX[0]) & (frequencies > 1 / _PERIOD_LIMITS_PX[1])
    magnitudes = abs(fft.rfft2(windowed, (_SPECTRUM_SIDE, _SPECTRUM_SIDE))[:, is_in_band])
    periods = np.full(is_reliable.shape, np.nan)
    periods[is_reliable] = 1 / frequencies[is_in_band][magnitudes.argmax(1)]
    return periods
