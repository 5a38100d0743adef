"""The random selection, noise and filters from which degradations are built. Images are [N, S, S]."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.fields import CELL_SIZE_PX, compute_grid_coordinates, sample_noise_texture
from fpfactory.models.common.image_ops import apply_binomial_blur, resize_maps
from fpfactory.models.common.random_streams import LatentSampler, sample_standard_normal

FINE_GRAIN_PX = 0.8
SPECK_GRAIN_PX = 1.7
BLOT_GRAIN_PX = 3.0
RIDGE_WINDOW_PX = 9  # it contains both a ridge and a valley
_COARSE_GRAIN_CELLS = 5.0
_PROBABILITY_FACTOR = (0.0, 1.15)
_LATENT_DIM = 64  # random numbers for one degradation of one crop


class CropSelector:
    """Selects the crops that each degradation applies to, so that no work is spent on the others.

    Each crop scales all probabilities by a factor of its own, so some crops are nearly intact.

    Args:
        rng: The source of all randomness.
        crop_count: The number of crops.
        strength: A multiplier of all the factors.
        device: The device of the crops.
    """

    def __init__(self, rng: np.random.Generator, crop_count: int, strength: float, device: torch.device) -> None:
        self.rng = rng
        self._factors = strength * rng.uniform(*_PROBABILITY_FACTOR, crop_count)
        self._device = device

    def create_sampler(self, row_count: int, latent_dim: int = _LATENT_DIM) -> LatentSampler:
        return LatentSampler(sample_standard_normal(self.rng, row_count, latent_dim).to(self._device), 0, latent_dim)

    def apply(
        self,
        probability: float,
        degrade: Callable[..., Tensor],
        images: Tensor,
        *maps: Tensor,
        is_scaled: bool = True,
    ) -> None:
        """Replace random rows of `images`, in place, with `degrade(sampler, images, *maps)` of those rows."""
        probabilities = probability * self._factors if is_scaled else probability
        rows = torch.from_numpy(np.flatnonzero(self.rng.random(len(images)) < probabilities)).to(self._device)
        if len(rows):
            inputs = (tensor.index_select(0, rows) for tensor in (images, *maps))
            images[rows] = degrade(self.create_sampler(len(rows)), *inputs)


def compute_local_max(images: Tensor, window: int) -> Tensor:
    """Apply a maximum filter whose side `window` is a power of 3. On a CPU, `max_pool2d` takes five times as long."""
    step = window // 3
    if step > 1:
        images = compute_local_max(images, step)
    images = F.pad(images, [step] * 4, mode="replicate")
    for axis in (1, 2):
        length = images.shape[axis] - 2 * step
        shifted = [images.narrow(axis, index * step, length) for index in range(3)]
        images = torch.maximum(torch.maximum(shifted[0], shifted[1]), shifted[2])
    return images


def compute_local_mean(images: Tensor) -> Tensor:
    return resize_maps(apply_binomial_blur(F.avg_pool2d(images, CELL_SIZE_PX)), (images.shape[-2], images.shape[-1]))


def sample_coarse_noise(sampler: LatentSampler, side: int) -> Tensor:
    return resize_maps(sample_noise_texture(sampler, _COARSE_GRAIN_CELLS, side // CELL_SIZE_PX), (side, side))


def sample_line_distance(sampler: LatentSampler, angle: Tensor, side: int) -> Tensor:
    """Return each pixel's signed distance from a line at `angle` with a random offset."""
    x, y = compute_grid_coordinates(side, side, angle.device)
    return y * angle.cos() - x * angle.sin() + sampler.sample_uniform(-side / 2, side / 2)
