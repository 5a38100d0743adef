"""Degradations of the skin and its contact with the sensor. Images are [N, S, S], from -1 (black) to 1 (white)."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.augmentation.crops import TrainingCrops
from fpfactory.models.augmentation.primitives import (
    BLOT_GRAIN_PX,
    FINE_GRAIN_PX,
    RIDGE_WINDOW_PX,
    SPECK_GRAIN_PX,
    CropSelector,
    compute_local_max,
    compute_local_mean,
    sample_coarse_noise,
    sample_line_distance,
)
from fpfactory.models.common.fields import compute_grid_coordinates, sample_noise_texture, sample_smooth_field
from fpfactory.models.common.image_ops import apply_binomial_blur, resize_maps, to_sampling_grid
from fpfactory.models.common.random_streams import LatentSampler

_MAX_THICKNESS_CHANGE = 1.3
_MAX_HOLLOWNESS = 1.1
_MAX_MIDLINE_OPACITY = 1.3
_MIDLINE_THRESHOLD = 0.55

_MAX_DRYNESS = 2.6
_MAX_WETNESS = 2.4
_SPOT_THRESHOLD = 2.2  # in standard deviations of the noise
_SPOT_SHARPNESS = (1.0, 4.0)

_REDRAW_OPACITY = (0.6, 1.5)
_REDRAW_THRESHOLD = (-1.0, 1.5)  # on the height of the ridges, which runs from -1 to 1
_DOT_AMPLITUDE = (0.25, 1.1)
_DOT_SHARPNESS = (1.5, 5.0)
_MAX_DOT_LOG_CONTRAST_STD = 0.9
_MAX_FRINGE_FADING = 0.95
_FRINGE_CELL_PX = 16

_MAX_CREASE_COUNT = 6
_CREASE_WIDTH_PX = (1.0, 5.0)
_CREASE_ANGLE_STD = 0.35
_CREASE_DISPLACEMENT_PX = 6

_CRACK_NOISE_FREQUENCY = (0.4, 1.5)  # at 1, cracks are about 13 px apart
_CRACK_ELONGATION = (5.0, 14.0)
_CRACK_HALF_WIDTH_PX = (0.5, 1.7)
_CRACK_NOISE_SLOPE = 0.24  # of noise with the grain BLOT_GRAIN_PX, for each pixel
_MAX_CRACK_BEND_PX = 14

_MAX_SMUDGE_OPACITY = 1.2
_SMUDGE_INTENSITY_OFFSET = (-0.3, 0.1)


def _change_ridge_thickness(sampler: LatentSampler, images: Tensor) -> Tensor:
    thickness_field = sampler.sample_normal(0, 0.7) + sample_smooth_field(sampler, 4, images.shape[-1]) / 2
    thickening = (sampler.sample_uniform(0, _MAX_THICKNESS_CHANGE) * thickness_field).clamp(-1, 1)
    thinner = apply_binomial_blur(compute_local_max(images, 3))
    thicker = -apply_binomial_blur(compute_local_max(-images, 3))
    return torch.lerp(images, torch.where(thickening > 0, thicker, thinner), thickening.abs())


def _hollow_ridges(sampler: LatentSampler, images: Tensor, valley_intensity: Tensor, skin_mask: Tensor) -> Tensor:
    """Ink that is squeezed to a ridge's edges leaves its centre light."""
    hollowness = sampler.sample_uniform(0, _MAX_HOLLOWNESS) * (1 + sample_coarse_noise(sampler, images.shape[-1]) / 4)
    depth = (valley_intensity - apply_binomial_blur(compute_local_max(images, 3))).clamp(min=0)
    return images + hollowness.clamp(0, 0.85) * skin_mask * depth


def _add_midline_specks(sampler: LatentSampler, images: Tensor, intensity: Tensor, height: Tensor) -> Tensor:
    """Draw specks of `intensity` along the crests of `height`: pores on ridges, or incipient ridges in valleys."""
    midline_mask = ((height - _MIDLINE_THRESHOLD) / (1 - _MIDLINE_THRESHOLD)).clamp(min=0).square()
    speck_noise = sample_noise_texture(sampler, SPECK_GRAIN_PX, images.shape[-1])
    texture = speck_noise * sampler.sample_uniform(0.3, 1.2) + sampler.sample_uniform()
    opacity = midline_mask * texture * sampler.sample_uniform(0, _MAX_MIDLINE_OPACITY)
    return torch.lerp(images, intensity, opacity.clamp(0, 1))


def _sample_speck_noise(sampler: LatentSampler, side: int, min_blend_angle: float = 0) -> Tensor:
    """Sample unit-variance noise whose grain lies between fine and that of specks."""
    blend_angle = sampler.sample_uniform(min_blend_angle, math.pi / 2)
    fine_noise = sample_noise_texture(sampler, FINE_GRAIN_PX, side)
    return fine_noise * blend_angle.cos() + sample_noise_texture(sampler, SPECK_GRAIN_PX, side) * blend_angle.sin()


def _add_spots(max_severity: float, sampler: LatentSampler, images: Tensor, intensity: Tensor, mask: Tensor) -> Tensor:
    """Draw clustered specks and blots of `intensity`."""
    side = images.shape[-1]
    severity = sampler.sample_uniform(0, max_severity)
    offset = severity * (0.75 + 0.3 * sample_coarse_noise(sampler, side)) - _SPOT_THRESHOLD
    spots = torch.sigmoid((_sample_speck_noise(sampler, side) + offset) * sampler.sample_uniform(*_SPOT_SHARPNESS))
    return torch.lerp(images, intensity, spots * severity.clamp(max=1) * mask)


def _compute_fringe(mask: Tensor) -> Tensor:
    """Return 1 at the edge of `mask`, falling to 0 about 30 px inside it."""
    coverage = apply_binomial_blur(apply_binomial_blur(apply_binomial_blur(F.avg_pool2d(mask, _FRINGE_CELL_PX))))
    return resize_maps((2 - 2 * coverage).clamp(0, 1), (mask.shape[1], mask.shape[2]))


def _redraw_ridges(
    sampler: LatentSampler,
    images: Tensor,
    ridge_intensity: Tensor,
    valley_intensity: Tensor,
    ridge_height: Tensor,
    skin_mask: Tensor,
) -> Tensor:
    """Dry or elderly skin touches the sensor only in dots along the ridges, and wet skin floods the valleys."""
    side = images.shape[-1]
    threshold = sampler.sample_uniform(*_REDRAW_THRESHOLD) + 0.3 * sample_smooth_field(sampler, 4, side)
    amplitude = sampler.sample_uniform(*_DOT_AMPLITUDE)
    threshold = (threshold + _compute_fringe(skin_mask) / 2).clamp(-0.8 - amplitude / 2, 0.6 + amplitude)
    logits = ridge_height + _sample_speck_noise(sampler, side, 0.4) * amplitude - threshold
    log_contrast_std = sampler.sample_uniform(0, _MAX_DOT_LOG_CONTRAST_STD)
    contrast = ((sample_noise_texture(sampler, BLOT_GRAIN_PX, side) - 1) * log_contrast_std).exp().clamp(max=1.3)
    dots = torch.sigmoid(logits * sampler.sample_uniform(*_DOT_SHARPNESS)) * contrast * skin_mask
    redrawn = valley_intensity + dots * (ridge_intensity - valley_intensity)
    return torch.lerp(images, redrawn, sampler.sample_uniform(*_REDRAW_OPACITY).clamp(max=1) * skin_mask)


def _fade_fringe(sampler: LatentSampler, images: Tensor, valley_intensity: Tensor, skin_mask: Tensor) -> Tensor:
    fading = sampler.sample_uniform(0, _MAX_FRINGE_FADING).sqrt()
    return torch.lerp(images, valley_intensity, _compute_fringe(skin_mask) * fading)


def _add_creases(sampler: LatentSampler, images: Tensor, valley_intensity: Tensor, skin_mask: Tensor) -> Tensor:
    """Draw a few roughly parallel, intermittent lines."""
    side = images.shape[-1]
    mean_angle = sampler.sample_uniform(0, math.pi)
    displacement = sample_smooth_field(sampler, 4, side) * _CREASE_DISPLACEMENT_PX
    line_probability = sampler.sample_uniform()
    modulation = sample_coarse_noise(sampler, side)
    mask = torch.zeros_like(displacement)
    for _ in range(_MAX_CREASE_COUNT):
        angle = mean_angle + sampler.sample_normal(0, _CREASE_ANGLE_STD)
        distance = sample_line_distance(sampler, angle, side) + displacement
        width = sampler.sample_uniform(*_CREASE_WIDTH_PX)
        line = 1.5 - (distance / width).square() + modulation * sampler.sample_normal(0, 0.5)
        mask = torch.maximum(mask, line * (sampler.sample_uniform() < line_probability))
    return torch.lerp(images, valley_intensity, mask.clamp(max=1) * skin_mask)


def _add_cracks(sampler: LatentSampler, images: Tensor, valley_intensity: Tensor, skin_mask: Tensor) -> Tensor:
    """Draw many thin, nearly parallel cracks: the zero crossings of elongated noise."""
    side = images.shape[-1]
    angle = sampler.sample_uniform(0, math.pi)
    x, y = compute_grid_coordinates(side, side, angle.device)
    frequency = sampler.sample_uniform(*_CRACK_NOISE_FREQUENCY)
    bend = sample_smooth_field(sampler, 3, side) * sampler.sample_uniform(0, _MAX_CRACK_BEND_PX)
    across = (y * angle.cos() - x * angle.sin() + bend) * frequency
    along = (x * angle.cos() + y * angle.sin()) / sampler.sample_uniform(*_CRACK_ELONGATION)
    noise = torch.stack([sample_noise_texture(sampler, BLOT_GRAIN_PX, side) for _ in range(2)], dim=1)
    grid = to_sampling_grid(along, across) * (2 / side)
    height, modulation = F.grid_sample(noise, grid, padding_mode="reflection", align_corners=False).unbind(1)
    half_width = sampler.sample_uniform(*_CRACK_HALF_WIDTH_PX) * frequency * _CRACK_NOISE_SLOPE
    presence = modulation + 0.5 * sample_smooth_field(sampler, 3, side) + sampler.sample_uniform(-0.6, 1.8)
    cracks = (1.3 - (height / half_width).square() / 2).clamp(0, 1) * presence.clamp(0, 1)
    return torch.lerp(images, valley_intensity, cracks * skin_mask)


def _add_smudges(sampler: LatentSampler, images: Tensor, skin_mask: Tensor) -> Tensor:
    side = images.shape[-1]
    smudge_field = sample_smooth_field(sampler, 4, side) + sample_coarse_noise(sampler, side) / 4
    opacity = (smudge_field * sampler.sample_uniform(0, _MAX_SMUDGE_OPACITY)).clamp(0, 0.92)
    smudged = compute_local_mean(images) + sampler.sample_uniform(*_SMUDGE_INTENSITY_OFFSET) * skin_mask
    return torch.lerp(images, smudged, opacity)


def apply_skin_degradations(crops: TrainingCrops, selector: CropSelector) -> Tensor:
    """Return the images of `crops` after each degradation, with the probability that is listed here."""
    images = crops.image.clone()
    valley_intensity = compute_local_mean(compute_local_max(images, RIDGE_WINDOW_PX))
    ridge_intensity = -compute_local_mean(compute_local_max(-images, RIDGE_WINDOW_PX))
    skin_mask = compute_local_mean(crops.mask)
    ridge_height = -apply_binomial_blur(apply_binomial_blur(crops.clean))

    selector.apply(0.4, _change_ridge_thickness, images)
    selector.apply(0.2, _hollow_ridges, images, valley_intensity, skin_mask)
    selector.apply(0.3, _add_midline_specks, images, valley_intensity, ridge_height)
    selector.apply(0.15, _add_midline_specks, images, ridge_intensity, -ridge_height * crops.mask)
    selector.apply(0.5, _redraw_ridges, images, ridge_intensity, valley_intensity, ridge_height, skin_mask)
    selector.apply(0.25, functools.partial(_add_spots, _MAX_WETNESS), images, ridge_intensity, skin_mask)
    selector.apply(0.35, functools.partial(_add_spots, _MAX_DRYNESS), images, valley_intensity, skin_mask)
    selector.apply(0.35, _add_creases, images, valley_intensity, skin_mask)
    selector.apply(0.4, _add_cracks, images, valley_intensity, skin_mask)
    selector.apply(0.25, _add_cracks, images, valley_intensity, skin_mask)
    selector.apply(0.35, _fade_fringe, images, valley_intensity, skin_mask)
    selector.apply(0.25, _add_smudges, images, skin_mask)
    return images
