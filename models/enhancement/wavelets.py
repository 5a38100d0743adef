"""The Haar wavelet transform and wavelet attention."""

from typing import Any

import torch
from torch import Tensor

WaveletBands = tuple[Tensor, Tensor, Tensor, Tensor]  # LL, then the horizontal, vertical and diagonal details


def _apply_haar_butterfly(
    top_left: Tensor, top_right: Tensor, bottom_left: Tensor, bottom_right: Tensor
) -> WaveletBands:
    """Apply the orthonormal 2 × 2 Haar transform, which is its own inverse."""
    top_low = (top_left + top_right) / 2
    bottom_low = (bottom_left + bottom_right) / 2
    top_high = (top_left - top_right) / 2
    bottom_high = (bottom_left - bottom_right) / 2
    return top_low + bottom_low, top_low - bottom_low, top_high + bottom_high, top_high - bottom_high


def _split_bands(x: Tensor) -> WaveletBands:
    return _apply_haar_butterfly(x[..., ::2, ::2], x[..., ::2, 1::2], x[..., 1::2, ::2], x[..., 1::2, 1::2])


def _merge_bands(*bands: Tensor) -> Tensor:
    corners = [corner.permute(0, 2, 3, 1) for corner in _apply_haar_butterfly(*bands)]
    batch_size, height, width, channel_count = corners[0].shape
    rows = torch.stack([torch.cat(corners[:2], dim=3), torch.cat(corners[2:], dim=3)], dim=2)  # [N, h, 2, w, 2C]
    return rows.reshape(batch_size, 2 * height, 2 * width, channel_count).permute(0, 3, 1, 2)


class _HaarTransform(torch.autograd.Function):
    """A transform whose gradient is its inverse, which is much cheaper than autograd's for strided slices."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> WaveletBands:
        return _split_bands(x)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        return _merge_bands(*gradients)


def compute_dwt(x: Tensor) -> WaveletBands:
    """Transform `x` [N, C, H, W], whose H and W are even, into four bands [N, C, H / 2, W / 2]."""
    return _HaarTransform.apply(x) if x.requires_grad else _split_bands(x)


def compute_inverse_dwt(bands: WaveletBands) -> Tensor:
    """Invert `compute_dwt`."""
    return _merge_bands(*bands)


def apply_wavelet_attention(bands: WaveletBands) -> Tensor:
    """Weight the low band by a softmax of the details over channels (equations 2 to 4)."""
    low, horizontal, vertical, _ = bands
    weights = (horizontal + vertical).permute(0, 2, 3, 1).softmax(-1).permute(0, 3, 1, 2)
    return torch.addcmul(low, low, weights.to(low.dtype))
