"""A first layer for networks that read ridges at 500 dpi."""

import math

import torch
from torch import Tensor, nn

QUADRATURE_CHANNEL_COUNT = 48
_STEM_SIDE_PX = 16
_STEM_STRIDE_PX = 4
_GABOR_BANKS = ((8.0, 3.2, 8), (10.5, 4.0, 8))  # the period and the standard deviation in pixels, and the orientations


def _build_gabor_filters() -> Tensor:
    """Return the cosine filters and then the sine filters of `_GABOR_BANKS`, [32, 1, side, side]."""
    x = torch.arange(_STEM_SIDE_PX) - (_STEM_SIDE_PX - 1) / 2
    y = x[:, None]
    filters = []
    for bank_index, (period, std, orientation_count) in enumerate(_GABOR_BANKS):
        angles = (torch.arange(orientation_count) + bank_index / 2).view(-1, 1, 1) * (math.pi / orientation_count)
        phases = (x * angles.cos() + y * angles.sin()) * (2 * math.pi / period)
        filters.append(torch.stack([phases.cos(), phases.sin()]) * (-(x**2 + y**2) / (2 * std**2)).exp())
    return torch.cat(filters, 1).flatten(0, 1)[:, None]


class QuadratureStem(nn.Conv2d):
    """Learnable complex filters with a stride of 4 px. It outputs their real and imaginary parts, and magnitudes.

    A magnitude does not depend on the ridges' phase, and dips at a minutia. From random filters and ReLU, a network
    takes hundreds of steps longer to find minutiae.
    """

    def __init__(self) -> None:
        filters = _build_gabor_filters()
        padding = (_STEM_SIDE_PX - _STEM_STRIDE_PX) // 2
        super().__init__(1, len(filters), _STEM_SIDE_PX, _STEM_STRIDE_PX, padding, bias=False)
        with torch.no_grad():
            self.weight.copy_(filters)

    def forward(self, images: Tensor) -> Tensor:
        responses = super().forward(images)
        real, imaginary = responses.chunk(2, 1)
        return torch.cat([responses, (real * real + imaginary * imaginary + 1).sqrt()], 1)
