"""Similarity metrics for images [N, 1, H, W] with intensities from -1 to 1."""

import torch
from torch import Tensor
from torch.nn import functional as F


def compute_psnr(first: Tensor, second: Tensor) -> float:
    """Return the peak signal-to-noise ratio, in decibels."""
    return (10 * torch.log10(4 / F.mse_loss(first, second))).item()


def compute_ssim(first: Tensor, second: Tensor) -> float:
    """Return the mean structural similarity of Wang et al. (2004), with their 11 × 11 Gaussian window."""
    taps = torch.exp(-((torch.arange(11, device=first.device) - 5) / 1.5).square() / 2)
    window = (torch.outer(taps, taps) / taps.sum().square())[None, None]
    x = (first + 1) / 2
    y = (second + 1) / 2
    mean_x = F.conv2d(x, window)
    mean_y = F.conv2d(y, window)
    mean_product = mean_x * mean_y
    squared_mean_sum = mean_x.square() + mean_y.square()
    covariance = F.conv2d(x * y, window) - mean_product
    variance_sum = F.conv2d(x * x, window) + F.conv2d(y * y, window) - squared_mean_sum
    luminance = (2 * mean_product + 0.01**2) / (squared_mean_sum + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variance_sum + 0.03**2)).mean().item()
