"""Losses between generated and real prints, on statistics that are invariant to ridge orientation and phase."""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.random_streams import create_rng, sample_standard_normal

_PATCH_PX = 7
_PATCH_COUNTS = (512, 384, 256, 128)  # per image, at each pyramid level; a level has half the previous resolution
_FEATURE_COUNT = 16
_RANDOM_PROJECTION_COUNT = 12
_ENERGY_KNEE = 0.03  # for intensities in [-1, 1]; energies count linearly below this, and logarithmically above
_POSITION_WEIGHT = 1.5
_BACKGROUND_CELL_PX = 16


@functools.cache
def _build_filter_bank(device: torch.device) -> Tensor:
    """Return filters over a flattened patch: its centre, its mean, 3 curvatures, 2 gradients and 3 fine details."""
    y, x = torch.meshgrid(*[torch.arange(_PATCH_PX) - _PATCH_PX // 2.0] * 2, indexing="ij")
    gaussian = torch.exp(-(x.square() + y.square()) / 2) / (2 * math.pi)
    impulse = ((x == 0) & (y == 0)).float()
    fine_x, fine_y = (2 * impulse - impulse.roll(1, axis) - impulse.roll(-1, axis) for axis in (1, 0))
    checkerboard = 2 * fine_x - fine_x.roll(1, 0) - fine_x.roll(-1, 0)
    curvatures = [gaussian * (x.square() + y.square() - 2), gaussian * (x.square() - y.square()), gaussian * 2 * x * y]
    details = torch.stack([*curvatures, gaussian * x, gaussian * y, fine_x / 2, fine_y / 2, checkerboard / 4])
    details = details.flatten(1)
    box = torch.full((1, _PATCH_PX**2), _PATCH_PX**-2)
    return torch.cat([impulse.view(1, -1), box, details - details.mean(1, True)]).to(device)


def _compute_patch_features(patches: Tensor) -> Tensor:
    """Return the features [N, _FEATURE_COUNT, P] of `patches` [N, _PATCH_PX², P]."""
    responses = _build_filter_bank(patches.device) @ patches
    centre, mean, laplacian, saddle_cos, saddle_sin, gradient_x, gradient_y, fine_x, fine_y, checkerboard = (
        responses.unbind(1)
    )

    # The structure tensor.
    squares = patches.unflatten(1, (_PATCH_PX, _PATCH_PX))
    dx = squares[:, 1:-1, 2:] - squares[:, 1:-1, :-2]
    dy = squares[:, 2:, 1:-1] - squares[:, :-2, 1:-1]
    xx, yy, xy = ((first * second).mean((1, 2)) / 4 for first, second in ((dx, dx), (dy, dy), (dx, dy)))
    total_energy = xx + yy + 2e-5
    coherent_energy = _compute_smooth_norm(xx - yy, 2 * xy)
    std = ((patches - mean[:, None]).square().mean(1) + 1e-5).sqrt()
    along_ridge = ((total_energy - coherent_energy).clamp(min=1e-6) / 2).sqrt()

    # Filter responses, steered by twice the angle of the ridge normal.
    cos, sin = ((component / coherent_energy).detach() for component in (xx - yy, 2 * xy))
    steered = cos * saddle_cos + sin * saddle_sin
    gradient_energy = gradient_x.square() + gradient_y.square()
    normal_excess = cos * (gradient_x**2 - gradient_y**2) + sin * 2 * gradient_x * gradient_y
    gradients = [((gradient_energy + sign * normal_excess).clamp(min=0) + 1e-6).sqrt() for sign in (1, -1)]

    signed = torch.stack(
        [fine_x, fine_y, checkerboard, laplacian - steered, cos * saddle_sin - sin * saddle_cos], dim=1
    )
    energies = torch.stack([*gradients, along_ridge, coherent_energy.sqrt(), std], dim=1)
    linear = torch.stack([centre, mean, laplacian + steered, laplacian - steered, along_ridge, std], dim=1)
    compressed = signed * (_ENERGY_KNEE * (signed.abs() + _ENERGY_KNEE)).rsqrt()
    return torch.cat([linear, compressed, (energies / _ENERGY_KNEE + 1).log()], dim=1)


def _compute_smooth_norm(x: Tensor, y: Tensor, epsilon: float = 1e-5) -> Tensor:
    return (x.square() + y.square() + epsilon**2).sqrt()


def _build_pyramid(images: Tensor) -> list[Tensor]:
    levels = [images[:, None]]
    for _ in _PATCH_COUNTS[1:]:
        levels.append(F.avg_pool2d(levels[-1], 2))
    return [level[:, 0] for level in levels if min(level.shape[2:]) >= _PATCH_PX]


def _sample_patches(level: Tensor, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return the flat pixel indices [_PATCH_PX² × count] of random patches, and their centres in [-1, 1]."""
    height, width = level.shape[1:]
    top, left = (torch.from_numpy(rng.integers(side - _PATCH_PX + 1, size=count)) for side in (height, width))
    offsets = torch.arange(_PATCH_PX)
    pixel_indices = (offsets[:, None] * width + offsets).view(-1, 1) + top * width + left
    centres = torch.stack([(left + _PATCH_PX / 2) / width, (top + _PATCH_PX / 2) / height], dim=1) * 2 - 1
    return pixel_indices.flatten().to(level.device), centres.to(level.device)


def _extract_features(level: Tensor, pixel_indices: Tensor) -> Tensor:
    pixels = level.flatten(1).gather(1, pixel_indices.expand(len(level), -1))
    return _compute_patch_features(pixels.unflatten(1, (_PATCH_PX**2, -1)))


def measure_feature_stds(images: Tensor) -> Tensor:
    """Return the standard deviation [levels, features, 1] of each feature in the real `images` [N, H, W]."""
    rng = create_rng("texture spreads")
    level_features = [
        _extract_features(level, _sample_patches(level, _PATCH_COUNTS[0], rng)[0]) for level in _build_pyramid(images)
    ]
    return torch.stack([features.std((0, 2))[:, None] + 0.01 for features in level_features])


def sort_last_dimension(values: Tensor) -> Tensor:
    """Sort `values` along the last axis. On a CPU, NumPy sorts several times faster than torch."""
    if not values.is_cpu:
        return values.sort().values
    if not values.requires_grad:
        return torch.from_numpy(np.sort(values.numpy()))
    return values.gather(-1, torch.from_numpy(np.argsort(values.detach().numpy())))


def compute_texture_loss(
    fake: Tensor, real: Tensor, position_maps: Tensor, feature_stds: Tensor, rng: np.random.Generator
) -> Tensor:
    """Compute the sliced Wasserstein distance (Rabin et al., 2011) between the patches of paired images.

    Args:
        fake: Generated images [N, H, W].
        real: The real image that each of them imitates.
        position_maps: Each cell's position on the contact area and the platen, [N, C, rows, columns], so that patches
            are compared with patches at similar positions.
        feature_stds: The result of `measure_feature_stds`.
        rng: Samples the patches and the projections.

    Returns:
        The mean distance over the images and the pyramid levels.
    """
    distances = []
    levels = zip(_build_pyramid(fake), _build_pyramid(real), _PATCH_COUNTS, feature_stds, strict=False)
    for fake_level, real_level, patch_count, stds in levels:
        pixel_indices, centres = _sample_patches(fake_level, patch_count, rng)
        grid = centres.expand(len(position_maps), 1, -1, -1)
        positions = F.grid_sample(position_maps, grid, align_corners=False)[:, :, 0]
        random_projections = sample_standard_normal(rng, _RANDOM_PROJECTION_COUNT, _FEATURE_COUNT) / _FEATURE_COUNT**0.5
        projections = torch.cat([torch.eye(_FEATURE_COUNT), random_projections]).to(fake.device) / stds.T
        position_weights = sample_standard_normal(rng, len(projections), position_maps.shape[1])
        uses_position = sample_standard_normal(rng, len(projections), 1).gt(0)
        shift = (position_weights * uses_position).to(fake.device) @ positions * _POSITION_WEIGHT
        fake_quantiles, real_quantiles = (
            sort_last_dimension(projections @ _extract_features(level, pixel_indices) + shift)
            for level in (fake_level, real_level)
        )
        distances.append(F.smooth_l1_loss(fake_quantiles, real_quantiles, beta=0.2))
    return torch.stack(distances).mean()


def compute_background_loss(fake: Tensor, real: Tensor, background_mask: Tensor) -> Tensor:
    """Return the L1 distance of the local mean intensities, weighted by `background_mask` [N, rows, columns]."""
    difference = F.avg_pool2d((fake - real)[:, None], _BACKGROUND_CELL_PX)
    weight = F.adaptive_avg_pool2d(background_mask[:, None], (difference.shape[2], difference.shape[3]))
    return (difference.abs() * weight).mean()
