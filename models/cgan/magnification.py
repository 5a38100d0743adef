"""Measuring how a sensor magnifies fingers along x and y, from the period of their ridges."""

import itertools
import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.cgan.appearance_maps import MAP_CELL_PX

_BLOCK_PX = 48
_PERIOD_RANGE_PX = (5, 18)
_MIN_BLOCK_CONTACT = 0.8
_PEAK_EXPONENT = 4

# The prior for a print without usable blocks, in the weight of a block whose peak has 1% of its power.
_PRIOR_PERIOD_PX = 9.5
_PRIOR_WEIGHTS = (1e-4, 1e-2)  # for the mean and for the anisotropy

# Standard deviations in the logarithm of the period.
_SENSOR_STD = 0.1
_FINGER_STD = 0.09
_MEASUREMENT_STD = 0.045  # between impressions on a sensor that does not distort
_MAX_IMPRESSION_STD = 0.15
_MEDIAN_ABSOLUTE_NORMAL = 0.6745


def measure_log_periods(image: Tensor, contact: Tensor) -> Tensor:
    """Return the logarithms [2] of the ridge period along x and along y.

    Each block contributes its spectral peak. A mean over the spectrum would be biased by noise and by the harmonics of
    thin valleys.

    Args:
        image: [H, W] on the CPU.
        contact: The fraction of each cell [H / MAP_CELL_PX, W / MAP_CELL_PX] that the finger covers.
    """
    side = min(_BLOCK_PX, *image.shape) // (2 * MAP_CELL_PX) * (2 * MAP_CELL_PX)
    blocks = image.unfold(0, side, side // 2).unfold(1, side, side // 2)
    block_contact = F.avg_pool2d(contact[None], side // MAP_CELL_PX, side // MAP_CELL_PX // 2)[0]
    blocks = blocks[block_contact[: blocks.shape[0], : blocks.shape[1]] > _MIN_BLOCK_CONTACT]
    if not len(blocks):
        return torch.full((2,), math.log(_PRIOR_PERIOD_PX))
    window = torch.hann_window(side, periodic=False).sqrt()
    blocks = (blocks - blocks.mean((1, 2), keepdim=True)) * torch.outer(window, window)
    frequency_y, frequency_x = torch.meshgrid(torch.fft.fftfreq(2 * side), torch.fft.rfftfreq(2 * side), indexing="ij")
    period = 1 / torch.hypot(frequency_x, frequency_y)
    in_band = (period > _PERIOD_RANGE_PX[0]) & (period < _PERIOD_RANGE_PX[1])
    power = torch.view_as_real(torch.fft.rfft2(blocks, s=(2 * side, 2 * side))[:, in_band]).square().sum(2) + 1e-9
    peak = power.amax(1, keepdim=True)
    peak_weights = F.normalize((power / peak) ** _PEAK_EXPONENT, p=1)
    log_period = peak_weights @ (period[in_band] / _PRIOR_PERIOD_PX).log()
    direction = peak_weights @ torch.cos(2 * torch.atan2(frequency_y, frequency_x)[in_band])

    # Weighted ridge regression of log period = mean + anisotropy × cos 2θ, where θ is the wave vector's angle.
    design = torch.stack([torch.ones_like(direction), direction])
    weighted = design * (peak[:, 0] / power.sum(1)).square()
    normal_matrix = weighted @ design.T + torch.diag(torch.tensor(_PRIOR_WEIGHTS))
    mean, anisotropy = torch.linalg.solve(normal_matrix, weighted @ log_period)
    return math.log(_PRIOR_PERIOD_PX) + torch.stack([mean + anisotropy, mean - anisotropy])


def estimate_log_scale(log_ratios: Tensor, finger_keys: Sequence[Hashable]) -> tuple[Tensor, Tensor]:
    """Estimate a sensor's log magnification along x and y.

    Args:
        log_ratios: Each print's `measure_log_periods` minus the mean of master prints, [N, 2].
        finger_keys: The finger of each print. A finger's prints are adjacent.

    Returns:
        The mean, which is shrunk towards 0 when few fingers support it, and the standard deviation between impressions.
    """
    shrinkage = _SENSOR_STD**2 / (_SENSOR_STD**2 + _FINGER_STD**2 / len(set(finger_keys)))
    is_same_finger = [first == second for first, second in itertools.pairwise(finger_keys)]
    differences = log_ratios.diff(dim=0)[torch.tensor(is_same_finger, dtype=torch.bool)]
    if not len(differences):
        return log_ratios.mean(0) * shrinkage, torch.zeros(2)
    total_std = differences.abs().median(0).values / (_MEDIAN_ABSOLUTE_NORMAL * math.sqrt(2))
    std = (total_std.square() - _MEASUREMENT_STD**2).clamp(0, _MAX_IMPRESSION_STD**2).sqrt()
    return log_ratios.mean(0) * shrinkage, std
