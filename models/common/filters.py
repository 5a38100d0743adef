"""Filters for images [N, 1, H, W] that several networks use."""

import torch
from torch import Tensor
from torch.nn import functional as F


def downsample_images(images: Tensor, factor: int) -> Tensor:
    """Reduce the resolution of `images` by `factor`, with a triangular filter."""
    if factor == 1:
        return images
    taps = factor - (torch.arange(2 * factor - 1, device=images.device) - (factor - 1)).abs()
    kernel = torch.outer(taps, taps).to(images.dtype) / factor**4
    return F.conv2d(F.pad(images, [factor // 2] * 4, mode="replicate"), kernel[None, None], stride=factor)


def _compute_neighbourhood_mean(values: Tensor, cell_size_px: int) -> Tensor:
    cell_means = F.avg_pool2d(F.avg_pool2d(values, cell_size_px), 3, 1, 1, count_include_pad=False)
    return F.interpolate(cell_means, values.shape[2:], mode="bilinear")


def normalize_local_contrast(images: Tensor, cell_size_px: int, variance_floor: float = 1e-3) -> Tensor:
    """Normalize the mean and variance of each neighbourhood of 3 × 3 cells, since they depend on the sensor.

    `variance_floor` is added to the variance, which limits the gain in blank areas.
    """
    detail = images - _compute_neighbourhood_mean(images, cell_size_px)
    return detail * torch.rsqrt(_compute_neighbourhood_mean(detail.square(), cell_size_px) + variance_floor)
