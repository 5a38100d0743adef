"""Degradations by the sensor. Images are [N, S, S], from -1 (black) to 1 (white)."""

import functools

import torch
from torch import Tensor

from fpfactory.models.augmentation.primitives import (
    BLOT_GRAIN_PX,
    FINE_GRAIN_PX,
    RIDGE_WINDOW_PX,
    SPECK_GRAIN_PX,
    CropSelector,
    compute_local_max,
    compute_local_mean,
)
from fpfactory.models.common.fields import sample_noise_texture, sample_smooth_field
from fpfactory.models.common.image_ops import apply_binomial_blur
from fpfactory.models.common.random_streams import LatentSampler

_MAX_BLUR = 1.2
_MAX_SHARPENING = 2.0
_MAX_LOG_CONTRAST_LOSS = 0.9
_MAX_SPECK_DARKNESS = 1.0
_MAX_DIRT_AMPLITUDE = 0.22
_MAX_NOISE_AMPLITUDE = 0.2
_MAX_LOG_VIGNETTE = 0.5
_MAX_SHADING = 0.25
_LOG_GAMMA_STD = 0.3
_MIN_CONTRAST = 0.06
_FADED_INTENSITY = (-0.6, 1.2)


def _blend_with_blur(max_amount: float, sampler: LatentSampler, images: Tensor) -> Tensor:
    """Blur `images`, or sharpen them if `max_amount` is negative."""
    amount = sampler.sample_uniform(0, max_amount).clamp(max=1)
    return torch.lerp(images, apply_binomial_blur(apply_binomial_blur(images)), amount)


def _vary_contrast(sampler: LatentSampler, images: Tensor) -> Tensor:
    field = sample_smooth_field(sampler, 3, images.shape[-1]) - 0.5
    contrast = (sampler.sample_uniform(0, _MAX_LOG_CONTRAST_LOSS) * field).exp().clamp(max=1)
    brightened = torch.lerp(images, compute_local_max(images, RIDGE_WINDOW_PX), sampler.sample_uniform())
    return torch.lerp(compute_local_mean(brightened), images, contrast)


def _add_specks(sampler: LatentSampler, images: Tensor) -> Tensor:
    specks = (sample_noise_texture(sampler, SPECK_GRAIN_PX, images.shape[-1]) - 2).clamp(min=0)
    return images - specks * sampler.sample_uniform(0, _MAX_SPECK_DARKNESS)


def _add_dirt(sampler: LatentSampler, images: Tensor) -> Tensor:
    side = images.shape[-1]
    fine_dirt = sample_noise_texture(sampler, SPECK_GRAIN_PX, side)
    dirt = torch.lerp(fine_dirt, sample_noise_texture(sampler, BLOT_GRAIN_PX, side), sampler.sample_uniform(-0.3, 1))
    amplitude = sampler.sample_uniform(0, _MAX_DIRT_AMPLITUDE) * sampler.sample_uniform()
    return images + dirt * (1 + sample_smooth_field(sampler, 3, side) / 2) * amplitude


def _add_noise(grain_px: float, sampler: LatentSampler, images: Tensor) -> Tensor:
    amplitude = sampler.sample_uniform(0, _MAX_NOISE_AMPLITUDE) * sampler.sample_uniform()
    return images + sample_noise_texture(sampler, grain_px, images.shape[-1]) * amplitude


def _add_vignette(sampler: LatentSampler, images: Tensor) -> Tensor:
    field = (sample_smooth_field(sampler, 3, images.shape[-1]) - 1.5).clamp(max=0)
    return (images + 1) * (field * sampler.sample_uniform(0, _MAX_LOG_VIGNETTE)).exp() - 1


def _add_shading(sampler: LatentSampler, images: Tensor) -> Tensor:
    return images + sample_smooth_field(sampler, 3, images.shape[-1]) * sampler.sample_uniform(0, _MAX_SHADING)


def _apply_gamma(sampler: LatentSampler, images: Tensor) -> Tensor:
    return ((images + 1) / 2).clamp(1e-3, 1) ** sampler.sample_normal(0, _LOG_GAMMA_STD).exp() * 2 - 1


def _fade_images(sampler: LatentSampler, images: Tensor) -> Tensor:
    background = sampler.sample_uniform(*_FADED_INTENSITY).clamp(max=1).expand_as(images)
    return torch.lerp(background, images.clamp(-1, 1), _MIN_CONTRAST ** sampler.sample_uniform())


def apply_sensor_degradations(images: Tensor, selector: CropSelector) -> Tensor:
    """Apply each degradation with the probability that is listed here, and quantize. Modifies `images` in place."""
    selector.apply(0.3, functools.partial(_blend_with_blur, _MAX_BLUR), images)
    selector.apply(0.25, functools.partial(_blend_with_blur, -_MAX_SHARPENING), images)
    selector.apply(0.35, _vary_contrast, images)
    selector.apply(0.2, _add_specks, images)
    selector.apply(0.45, _add_dirt, images)
    selector.apply(0.45, functools.partial(_add_noise, FINE_GRAIN_PX), images)
    selector.apply(0.55, functools.partial(_add_noise, 0.0), images)
    selector.apply(0.25, _add_vignette, images)
    selector.apply(0.3, _add_shading, images)
    selector.apply(0.7, _apply_gamma, images, is_scaled=False)
    selector.apply(0.25, _fade_images, images)
    return images.clamp_(-1, 1).mul_(127.5).round_().div_(127.5)
