"""The contrastive losses of FPGAN-Control (equations 1 to 4), and the paired batches that they require."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.random_streams import LATENT_DIM, sample_standard_normal

# The paper gives no values for these.
APPEARANCE_SIDE_PX = 32
BLUR_KERNEL_SIZE = 7
BLUR_SIGMA = 1.5


class LatentBatch(NamedTuple):
    z_id: Tensor  # [B, LATENT_DIM]
    z_app: Tensor  # [B, LATENT_DIM]


def sample_paired_latents(rng: np.random.Generator, batch_size: int) -> LatentBatch:
    """Sample latents in adjacent pairs. The first half of the pairs share z_id, and the others share z_app."""
    z_id, z_app = sample_standard_normal(rng, 2, batch_size, LATENT_DIM)
    split_index = batch_size // 4 * 2
    z_id[1:split_index:2] = z_id[0:split_index:2]
    z_app[split_index + 1 :: 2] = z_app[split_index::2]
    return LatentBatch(z_id, z_app)


def compute_contrastive_loss(distances: Tensor, z: Tensor, same: float, other: float) -> Tensor:
    """Compute equation 2.

    Args:
        distances: [B, B], between all images of the batch.
        z: [B, LATENT_DIM]. Two images with equal rows are a positive pair, and any others a negative pair.
        same: The margin τ⁺ of positive pairs.
        other: The margin τ⁻ of negative pairs.

    Returns:
        The sum over all i ≠ j, where C⁺ and C⁻ are the numbers of positive and negative pairs.
    """
    shares_latent = (z[:, None] == z).all(-1)
    is_positive = shares_latent & ~torch.eye(len(z), dtype=torch.bool, device=z.device)
    is_negative = ~shares_latent
    positive_loss = (F.relu(distances - same) * is_positive).sum() / is_positive.sum().clamp(min=1)
    negative_loss = (F.relu(other - distances) * is_negative).sum() / is_negative.sum().clamp(min=1)
    return positive_loss + negative_loss


def compute_appearance_vectors(images: Tensor) -> Tensor:
    """Downsample, blur and flatten `images` [N, H, W] (equation 3)."""
    downsampled = F.interpolate(images[:, None].float(), APPEARANCE_SIDE_PX, mode="bilinear", antialias=True)
    radius = BLUR_KERNEL_SIZE // 2
    offsets = torch.arange(BLUR_KERNEL_SIZE, device=images.device) - radius
    taps = torch.exp(-(offsets / BLUR_SIGMA).square() / 2)
    kernel = torch.outer(taps, taps) / taps.sum().square()
    return F.conv2d(F.pad(downsampled, [radius] * 4, mode="replicate"), kernel[None, None]).flatten(1)


def compute_appearance_distances(vectors: Tensor) -> Tensor:
    """Return the mean squared differences [N, N] between all rows of `vectors` (equation 4)."""
    return (vectors[:, None] - vectors).square().mean(-1)
