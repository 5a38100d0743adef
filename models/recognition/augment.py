"""Random augmentations that imitate the variation between captures of one finger.

There is no mirroring, because a mirrored finger is a different identity.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.fields import compute_grid_coordinates, sample_smooth_field
from fpfactory.models.common.filters import normalize_local_contrast
from fpfactory.models.common.generator import from_uint8
from fpfactory.models.common.image_ops import resize_maps, to_sampling_grid
from fpfactory.models.common.random_streams import LATENT_DIM, LatentSampler, sample_standard_normal

# Lengths are in half heights of the frame, and intensities run from -1 to 1.
_CROP_FRACTION = 7 / 8
_ROTATION_STD = 0.12  # in radians
_ZOOM_STD = 0.02
_STRETCH_STD = 0.015
_SHIFT_STD = 0.08
_ELASTIC_AMPLITUDE = 0.01

_OCCLUSION_PROBABILITY = 0.4
_OCCLUSION_DISTANCE = (0.1, 0.7)
_OCCLUSION_EDGE_NOISE = 0.1
_OCCLUSION_SHARPNESS = 12

_LOG_GAMMA_STD = 0.3
_NOISE_AMPLITUDE = 0.4
_MAX_CONTRAST_LOSS = 0.75

# Strong augmentation is only for a network with local descriptors, which must generalize to any sensor.
_STRONG_ELASTIC_AMPLITUDE = 0.022
_LOG_FINGER_SCALE_STD = 0.07
_WINDOW_PROBABILITY = 0.15  # of a small sensor's window
_WINDOW_HALF_SIDE = (0.35, 0.6)
_RANDOM_BORDER_PROBABILITY = 0.3
_PRESSURE_PROBABILITY = 0.5
_PRESSURE_STD = 0.6
_RIDGE_SHARPNESS = (0.6, 2.2)
_SPECKLE_AMPLITUDE = 0.9
_SPECKLE_GRAINS_PX = (1.5, 3, 7)
_BLUR_PROBABILITY = 0.3
_LOG_CONTRAST_STD = 0.5
_NORMALIZATION_CELL_PX = 6


class AugmentedViews(NamedTuple):
    images: Tensor  # [N, 1, H, W], from -1 to 1
    grid: Tensor  # [N, H, W, 2]: each pixel's position in the source print, as `grid_sample` takes it
    rotation: Tensor  # [N, 1, 1], in radians
    visibility_mask: Tensor  # [N, H, W]: 1 where the print is not occluded
    noise_generator: torch.Generator


def _resize_pixels(pixels: Tensor, shape: list[int]) -> Tensor:
    """Resize uint8 `pixels`. On a CPU, torch is ten times as fast on four uint8 channels as on one float channel."""
    grouped = pixels.float() if pixels.is_cuda else pixels.view(-1, math.gcd(len(pixels), 4), *pixels.shape[2:])
    return F.interpolate(grouped, shape, mode="bilinear", antialias=True).reshape(-1, 1, *shape)


def _degrade_ridges(
    images: Tensor, sampler: LatentSampler, noise_generator: torch.Generator, strength: float
) -> Tensor:
    """Vary the ridge thickness and contrast of `images` [N, H, W] locally, break ridges into dots, and blur them."""
    image_count, height, width = images.shape
    shape = (height, width)
    background = images.amax((1, 2), keepdim=True)
    normalized = normalize_local_contrast(images[:, None], _NORMALIZATION_CELL_PX)[:, 0]
    amplitude = F.avg_pool2d(normalized[:, None].abs(), 5, 1, 2)[:, 0].clamp(max=0.7)  # keeps blank areas blank
    offset = _PRESSURE_STD * (sampler.sample_normal(0, 1) + sample_smooth_field(sampler, 4, shape))
    for grain_px in _SPECKLE_GRAINS_PX:
        speckle_shape = [math.ceil(side / grain_px) for side in shape]
        speckle = torch.randn(image_count, *speckle_shape, generator=noise_generator, device=images.device)
        offset = offset + resize_maps(speckle, shape) * _SPECKLE_AMPLITUDE * sampler.sample_uniform() ** 2
    ridges = ((normalized + strength * amplitude * offset) * sampler.sample_uniform(*_RIDGE_SHARPNESS)).tanh()
    pressure_severity = sampler.sample_severity(_PRESSURE_PROBABILITY * strength, 0.6)
    images = torch.lerp(images, ridges * amplitude + background - amplitude, pressure_severity)
    blurred = F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    images = torch.lerp(images, blurred, sampler.sample_severity(_BLUR_PROBABILITY, 0.3))
    contrast = (sample_smooth_field(sampler, 4, shape) * _LOG_CONTRAST_STD * strength).clamp(max=0).exp()
    return torch.lerp(background, images, contrast)


def _sample_warp(
    x: Tensor, y: Tensor, shape: tuple[int, int], sampler: LatentSampler, strength: float, finger_labels: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the source coordinates of the output pixels at `x` and `y`, and the rotation."""
    if finger_labels is None:
        rotation = sampler.sample_heavy_tailed(_ROTATION_STD * strength)
        zoom = sampler.sample_normal(1, _ZOOM_STD * strength)
        elastic_amplitude: Tensor | float = strength * _ELASTIC_AMPLITUDE
    else:
        rotation = sampler.sample_uniform(-math.pi, math.pi)
        zoom = sampler.sample_normal(1, _ZOOM_STD * strength)
        elastic_amplitude = strength * (_STRONG_ELASTIC_AMPLITUDE * sampler.sample_uniform())
        first_impression_rows = (finger_labels[:, None] == finger_labels).byte().argmax(1)
        zoom = zoom * sampler.sample_normal(0, _LOG_FINGER_SCALE_STD * strength).exp()[first_impression_rows]

    def warp_axis(coordinates: Tensor) -> Tensor:
        return (
            coordinates * zoom * sampler.sample_normal(1, _STRETCH_STD * strength)
            + sampler.sample_normal(0, _SHIFT_STD * strength)
            + elastic_amplitude * sample_smooth_field(sampler, 4, shape)
        )

    source_x = warp_axis(x * rotation.cos() - y * rotation.sin())
    source_y = warp_axis(x * rotation.sin() + y * rotation.cos())
    return source_x, source_y, rotation


def _augment_intensities(
    images: Tensor, sampler: LatentSampler, noise_generator: torch.Generator, strength: float
) -> Tensor:
    """Apply a random gamma, pixel noise and contrast loss to `images` [N, H, W]."""
    gamma = sampler.sample_normal(0, _LOG_GAMMA_STD * strength).exp()
    images = ((images + 1) / 2).clamp(1e-3, 1) ** gamma * 2 - 1
    noise = torch.rand(images.shape, generator=noise_generator, device=images.device) - 0.5
    contrast = 1 - _MAX_CONTRAST_LOSS * min(strength, 1) * sampler.sample_uniform() ** 2
    return (images + noise * _NOISE_AMPLITUDE * strength * sampler.sample_uniform() ** 3) * contrast


def augment_prints(
    pixels: Tensor, scale: float, rng: np.random.Generator, strength: float = 1, finger_labels: Tensor | None = None
) -> AugmentedViews:
    """Resample, crop, warp, occlude and degrade prints at random.

    Args:
        pixels: uint8 prints, [N, 1, H, W].
        scale: The output resolution divided by the input resolution.
        rng: The source of all randomness.
        strength: A multiplier of the augmentations' magnitudes and probabilities.
        finger_labels: [N]. If given, it selects strong augmentation: a random scale for each finger, any rotation,
            more elastic distortion, a small sensor window for some prints, and degraded ridges.

    Returns:
        The images, with the geometry that maps them back to `pixels`.
    """
    device = pixels.device
    scaled_height = pixels.shape[2] * scale
    scaled_width = pixels.shape[3] * scale
    shape = (round(scaled_height * _CROP_FRACTION), round(scaled_width * _CROP_FRACTION))
    sampler = LatentSampler(sample_standard_normal(rng, len(pixels), LATENT_DIM).to(device), 0, LATENT_DIM)
    noise_generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))
    if scale < 2 / 3:  # with the bilinear sampling below, this blurs as much as `downsample_images` does
        pixels = _resize_pixels(pixels, [round(1.5 * scaled_height), round(1.5 * scaled_width)])

    x, y = compute_grid_coordinates(shape, 2 * shape[0] / scaled_height, device)
    source_x, source_y, rotation = _sample_warp(x, y, shape, sampler, strength, finger_labels)
    grid = to_sampling_grid(source_x * (scaled_height / scaled_width), source_y)
    images = F.grid_sample(from_uint8(pixels), grid, padding_mode="border", align_corners=False)[:, 0]

    # A partial print: everything beyond an irregular line is occluded.
    occlusion_angle = sampler.sample_uniform(0, 2 * np.pi)
    u = x * occlusion_angle.cos() + y * occlusion_angle.sin()
    v = y * occlusion_angle.cos() - x * occlusion_angle.sin()
    edge_noise = _OCCLUSION_EDGE_NOISE * sample_smooth_field(sampler, 5, shape)
    edge_distance = u + edge_noise - sampler.sample_uniform(*_OCCLUSION_DISTANCE)
    is_occluded = sampler.sample_bernoulli(_OCCLUSION_PROBABILITY * strength)
    visibility_mask = 1 - (edge_distance * _OCCLUSION_SHARPNESS).clamp(0, 1) * is_occluded
    background = images.amax((1, 2), keepdim=True) - 0.05
    images = torch.lerp(background, images, visibility_mask)
    if finger_labels is not None:
        half_side = sampler.sample_uniform(*_WINDOW_HALF_SIDE)
        half_side = half_side + 9 * (1 - sampler.sample_bernoulli(_WINDOW_PROBABILITY * strength))
        is_inside = (grid.abs().amax(3) < 1) & (torch.maximum(u.abs(), v.abs()) < half_side)
        random_border = sampler.sample_uniform(-1, 1)
        border = torch.lerp(background, random_border, sampler.sample_bernoulli(_RANDOM_BORDER_PROBABILITY))
        images = torch.where(is_inside, _degrade_ridges(images, sampler, noise_generator, strength), border)
        visibility_mask = visibility_mask * is_inside

    images = _augment_intensities(images, sampler, noise_generator, strength)
    return AugmentedViews(images[:, None], grid, rotation, visibility_mask, noise_generator)
