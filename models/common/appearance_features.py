"""The appearance distance between two sets of prints, in the features of a fixed random network."""

import functools
import itertools

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.random_streams import create_rng, sample_standard_normal

_CHANNEL_COUNTS = (1, 16, 32, 64, 96)


@functools.cache
def _build_random_kernels(device: torch.device) -> list[Tensor]:
    rng = create_rng("look judge")  # the stream name is the seed, so it must not change
    kernels = [
        sample_standard_normal(rng, out_channels, in_channels, 4, 4) * (2 / (16 * in_channels)) ** 0.5
        for in_channels, out_channels in itertools.pairwise(_CHANNEL_COUNTS)
    ]
    return [(kernel - 0.8 * kernel.mean((2, 3), keepdim=True)).to(device) for kernel in kernels]


def extract_appearance_features(images: Tensor) -> Tensor:
    """Return the pooled activations [N, features] for `images` [N, H, W]. No generator is trained against them."""
    x = images[:, None]
    pooled_stages = []
    for kernel in _build_random_kernels(images.device):
        x = F.conv2d(x, kernel, stride=2, padding=1).relu_()
        pooled_stages.append(x.mean((2, 3)))
    return torch.cat(pooled_stages, dim=1).add(1e-4).sqrt()


def compute_feature_distance(real: Tensor, fake: Tensor, variance: Tensor) -> float:
    """Return the unbiased squared distance between the means of two sets of features, divided by `variance`.

    Args:
        real: The features of real prints, [N, features].
        fake: The features of generated prints, [M, features].
        variance: The total variance of the features of real prints.
    """
    sampling_bias = sum(features.var(0).sum() / len(features) for features in (real, fake))
    return (((real.mean(0) - fake.mean(0)).square().sum() - sampling_bias) / (variance + 1e-9)).item()
