"""Estimation of the ridge period of an image whose resolution is unknown."""

import numpy as np
from PIL import Image

from fpfactory.imaging.types import Uint8Image

_WINDOW_PX = 32
_MIN_CYCLES = 3  # per window; the next pyramid level measures longer periods
_MAX_CYCLES = 15
_MIN_PURITY = 0.4  # the fraction of a window's power that its dominant wave must have
_MIN_AMPLITUDE = 1.5  # RMS, in grey levels
_MIN_WINDOW_COUNT = 5
_MAX_DIRECTION_COHERENCE = 0.97  # parallel lines, such as a bar code or a scanner's stripes, exceed it
_MAX_WINDOWS_PER_SIDE = 40
_MIN_DISJOINT_SIDE_PX = 320  # in a smaller image the windows overlap
_PYRAMID_FACTORS = (1, 2, 4, 8, 16)

_TAPER = np.outer(*[np.hanning(_WINDOW_PX + 2)[1:-1]] * 2).astype(np.float32)
_CYCLES = np.fft.fftfreq(_WINDOW_PX, 1 / _WINDOW_PX)
_RADIUS = np.hypot(_CYCLES[:, None], _CYCLES)
_IN_BAND = (_RADIUS >= _MIN_CYCLES) & (_RADIUS <= _MAX_CYCLES)


def _find_waves(pixels: Uint8Image) -> tuple[np.ndarray, float]:
    """Return the wave vector (x + iy, cycles per pixel) of each window with one dominant wave, and their area."""
    min_stride = _WINDOW_PX if min(pixels.shape) >= _MIN_DISJOINT_SIDE_PX else _WINDOW_PX // 2
    stride = max(min_stride, max(pixels.shape) // _MAX_WINDOWS_PER_SIDE)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, _TAPER.shape)[::stride, ::stride]
    windows = windows.reshape(-1, *_TAPER.shape).astype(np.float32)
    windows -= (windows * _TAPER).sum(axis=(1, 2), keepdims=True) / _TAPER.sum()
    power = np.abs(np.fft.fft2(windows * _TAPER)) ** 2
    rows, columns = np.divmod((power * _IN_BAND).reshape(len(power), -1).argmax(axis=1), _WINDOW_PX)
    offsets = np.arange(-1, 2)
    peaks = power[
        np.arange(len(power))[:, None, None],
        (rows[:, None, None] + offsets[:, None]) % _WINDOW_PX,
        (columns[:, None, None] + offsets) % _WINDOW_PX,
    ]
    peak_power = peaks.sum(axis=(1, 2))
    wave_power = 2 * peak_power  # the spectrum of a real image is symmetric
    is_wave = (
        (wave_power >= _MIN_PURITY * power.sum(axis=(1, 2)))
        & (wave_power >= _MIN_AMPLITUDE**2 * _WINDOW_PX**2 * (_TAPER**2).sum())
        & (peaks[:, 1, 1] >= peaks.max(axis=(1, 2)))
    )
    weights = peaks[is_wave] / peak_power[is_wave, None, None]
    y = _CYCLES[rows[is_wave]] + weights.sum(axis=2) @ offsets
    x = _CYCLES[columns[is_wave]] + weights.sum(axis=1) @ offsets
    return (x + 1j * y) / _WINDOW_PX, float(is_wave.sum() * stride**2)


def estimate_ridge_period(pixels: Uint8Image) -> float | None:
    """Return the median ridge period in pixels, or None if the image has too few ridges to measure it."""
    image = Image.fromarray(pixels)
    period = None
    max_area = 0.0
    for factor in _PYRAMID_FACTORS:
        if min(pixels.shape) < factor * _WINDOW_PX:
            break
        waves, area = _find_waves(np.asarray(image.reduce(factor)))
        if len(waves) < _MIN_WINDOW_COUNT or area * factor**2 <= max_area:
            continue
        if np.abs(np.exp(2j * np.angle(waves)).mean()) <= _MAX_DIRECTION_COHERENCE:
            period = factor / float(np.median(np.abs(waves)))
            max_area = area * factor**2
    return period
