"""Sweat pores, in a row along the centre line of each ridge.

Each cell proposes the nearest point of a centre line, and non-maximum suppression spaces the proposals. Every step is
continuous, so rounding errors cannot add or remove a pore.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.fields import CELL_SIZE_PX, compute_grid_coordinates, sample_noise_texture
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.finger.ridge_flow import RidgeFlow

_MAX_CREST_DISTANCE_PX = 2.4  # a cell that is further from a centre line proposes no pore
_SELECTION_GAIN = 50  # a score that exceeds its neighbours' by the reciprocal of this gives a full pore
_SUPPRESSION_ROUND_COUNT = 2  # the second round fills the gaps that the first leaves
_JITTER_STD_PX = 0.8  # along the ridge
_AMPLITUDE_MEAN = 0.85
_AMPLITUDE_STD = 0.25


def _compute_neighbor_maximum(maps: Tensor) -> Tensor:
    """Return the maximum of each cell's eight neighbours, with zeros beyond the border."""
    padded = F.pad(maps, (1, 1, 1, 1))
    sides = torch.maximum(padded[..., :-2], padded[..., 2:])
    triples = torch.maximum(sides, padded[..., 1:-1])
    return torch.maximum(torch.maximum(triples[:, :-2], triples[:, 2:]), sides[:, 1:-1])


def _suppress_non_maxima(scores: Tensor) -> Tensor:
    """Return weights from 0 to 1 for `scores` of at most 1. No two adjacent cells both have a positive weight."""
    weights = torch.zeros_like(scores)
    for _ in range(_SUPPRESSION_ROUND_COUNT):
        remaining = (scores - torch.maximum(weights, _compute_neighbor_maximum(weights))).clamp_(min=0)
        margins = remaining - _compute_neighbor_maximum(remaining)
        weights = torch.maximum(weights, margins.mul_(_SELECTION_GAIN).clamp_(max=1))
    return weights


def _compute_crest_offset(ridges: Tensor, period: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return the distance along (-`sin`, `cos`) from each cell's centre to the nearest crest, from the local phase."""
    inner_pixels = (CELL_SIZE_PX // 2 - 1, CELL_SIZE_PX // 2)
    top_left, top_right, bottom_left, bottom_right = (
        ridges[:, row::CELL_SIZE_PX, column::CELL_SIZE_PX].contiguous()
        for row in inner_pixels
        for column in inner_pixels
    )
    height = (top_left + top_right + bottom_left + bottom_right) / 4
    slope = ((bottom_right - top_left) * (cos - sin) + (bottom_left - top_right) * (cos + sin)) / 2
    pixels_per_radian = period / (2 * math.pi)
    return torch.atan2(slope * pixels_per_radian, height) * pixels_per_radian


def sample_pores(sampler: LatentSampler, ridges: Tensor, flow: RidgeFlow) -> Tensor:
    """Sample the pores of `ridges` [F, H, W], whose `flow` is over the cells.

    Returns:
        Spots [F, 3, S] for `render_spots`, in pixels. There is one for each 2 × 2 cells, with amplitude 0 if unused.
    """
    rows, columns = flow.period.shape[1:]
    noise = sample_noise_texture(sampler, 0.0, (2 * rows, 2 * columns))
    (priority, amplitude), (jitter_x, jitter_y) = (half.chunk(2, dim=2) for half in noise.chunk(2, dim=1))
    cos = flow.orientation.cos()
    sin = flow.orientation.sin()
    across = _compute_crest_offset(ridges, flow.period, cos, sin)
    along = (jitter_x * cos + jitter_y * sin) * _JITTER_STD_PX  # a projection, because orientation is modulo pi
    weights = _suppress_non_maxima(torch.minimum(priority.sigmoid(), _MAX_CREST_DISTANCE_PX - across.abs()))

    x, y = compute_grid_coordinates((rows, columns), ridges.shape[1], ridges.device)
    amplitude = (_AMPLITUDE_MEAN + _AMPLITUDE_STD * amplitude).clamp_(min=0) * weights
    proposals = torch.stack([x + along * cos - across * sin, y + along * sin + across * cos, amplitude], dim=1)
    selected = proposals.mul_(weights.sign()[:, None])
    row_pairs = selected[:, :, ::2] + selected[:, :, 1::2]
    return (row_pairs[..., ::2] + row_pairs[..., 1::2]).flatten(2)
