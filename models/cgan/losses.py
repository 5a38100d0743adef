"""The losses of the texture network and the appearance network."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.cgan.appearance_maps import AppearanceMaps
from fpfactory.models.cgan.discriminator import DiscriminatorOutput
from fpfactory.models.common import distributed
from fpfactory.models.common.random_streams import sample_standard_normal
from fpfactory.models.sensors.texture_loss import sort_last_dimension

_MIN_RIDGE_CORRELATION = 0.88  # at a coherence of _CLEAN_COHERENCE or more
_CLEAN_COHERENCE = 0.8
_CORRELATION_PER_COHERENCE = 0.5
_CORRELATION_WINDOWS = 4  # along each side of a crop
_INTENSITY_WINDOWS = 3
_SUBPIXEL_PERIOD = 4  # the texture network's total stride
_MIN_SPECTRAL_POWER = 1e-5  # twice that of 8-bit quantization
_CONTRAST_BANDWIDTH = 0.6  # in the logarithm of the intensity range

_RANDOM_PROJECTION_COUNT = 26
_DIFFERENCE_FEATURE_WEIGHT = 0.4
_POSITION_WEIGHT = 0.7


def compute_relativistic_loss(higher: list[Tensor], lower: list[Tensor]) -> Tensor:
    """Return the paired loss (Jolicoeur-Martineau, 2019) that falls as the logits `higher` exceed `lower`."""
    return torch.stack([F.softplus(low - high).mean() for high, low in zip(higher, lower, strict=True)]).mean()


def compute_feature_matching_loss(generated: DiscriminatorOutput, real: DiscriminatorOutput) -> Tensor:
    """Return the relative L1 distance between the pooled features of each generated crop and its real crop."""
    pairs = zip(generated.pooled_features, map(Tensor.detach, real.pooled_features), strict=True)
    return torch.stack(
        [((values - target).abs().mean(1) / target.abs().mean(1)).mean() for values, target in pairs]
    ).mean()


def compute_intensity_loss(weighted_difference: Tensor) -> Tensor:
    """Return the mean absolute low-frequency part of `weighted_difference` [N, H, W]."""
    return F.adaptive_avg_pool2d(weighted_difference, _INTENSITY_WINDOWS).abs().mean()


def _compute_sorted_responses(images: Tensor) -> Tensor:
    """Return the sorted intensities, gradient magnitudes and Laplacians of every second pixel, [N, 3, pixels]."""
    centre = images[:, 1:-1:2, 1:-1:2]
    left = images[:, 1:-1:2, :-2:2]
    right = images[:, 1:-1:2, 2::2]
    above = images[:, :-2:2, 1:-1:2]
    below = images[:, 2::2, 1:-1:2]
    gradient = ((right - left).square() + (below - above).square() + 1e-5).sqrt()
    laplacian = left + right + above + below - 4 * centre
    return sort_last_dimension(torch.stack([centre, gradient, laplacian], dim=1).flatten(2))


def compute_histogram_loss(generated: Tensor, real: Tensor, gain: Tensor) -> Tensor:
    """Return the Wasserstein distance between the local responses of each pair of crops, times `gain` [N, 1, 1]."""
    return ((_compute_sorted_responses(generated) - _compute_sorted_responses(real)).abs() * gain).mean()


def compute_checkerboard_loss(weighted_images: Tensor) -> Tensor:
    """Penalize patterns with the period of the network's strides: 2 px in each image, and 4 px in the batch's mean."""
    count, height, _ = weighted_images.shape
    blocks = weighted_images.view(count, height // _SUBPIXEL_PERIOD, _SUBPIXEL_PERIOD, -1, _SUBPIXEL_PERIOD)
    spectra = torch.view_as_real(torch.fft.fft2(blocks.mean((1, 3)), norm="forward"))
    local_mean = spectra.mean(0)
    batch_mean = local_mean + (distributed.average_across_ranks(local_mean) - local_mean).detach()
    return spectra[:, ::2, ::2].flatten(1, 2)[:, 1:].abs().mean() + batch_mean.flatten(0, 1)[1:].abs().mean()


def compute_log_spectra(images: Tensor) -> Tensor:
    """Return the smoothed log power spectrum of each of square `images`, as [N, frequencies]."""
    window = torch.hann_window(images.shape[1], periodic=False, device=images.device).sqrt()
    spectra = torch.fft.rfft2((images - images.mean((1, 2), keepdim=True)) * torch.outer(window, window), norm="ortho")
    power = torch.view_as_real(spectra).square().sum(3)
    return (F.avg_pool2d(power, 2) + _MIN_SPECTRAL_POWER).log().flatten(1)


def compute_spectrum_loss(differences: Tensor, log_ranges: Tensor) -> Tensor:
    """Estimate the squared mean of the log spectra's `differences` [B, frequencies] among crops of similar contrast.

    Only products of different crops count, so the random part of a spectrum adds no bias. A discriminator alone leaves
    errors of a factor of 3 in narrow bands.
    """
    weights = torch.exp(-((log_ranges[:, None] - log_ranges) / _CONTRAST_BANDWIDTH).square() / 2).fill_diagonal_(0)
    products = differences @ differences.T / differences.shape[1]
    return (products * weights).sum() / (len(weights) * (len(weights) - 1))


def extract_ridge_band(images: Tensor) -> Tensor:
    """Band-pass `images` [N, H, W] around the ridge frequency, at half resolution."""
    reduced = F.avg_pool2d(images, 2)
    return reduced - F.avg_pool2d(reduced, 5, 1, 2, count_include_pad=False)


def compute_ridge_loss(generated_band: Tensor, master_band: Tensor, contact: Tensor, coherence: Tensor) -> Tensor:
    """Penalize windows whose ridges correlate less with the master's than the real crop's `coherence` requires."""
    generated = generated_band * contact
    master = master_band * contact
    products = torch.stack([generated * master, generated.square(), master.square(), contact, coherence], dim=1)
    means = F.adaptive_avg_pool2d(products, _CORRELATION_WINDOWS)
    covariance, generated_power, master_power, mean_contact, mean_coherence = means.unbind(1)
    correlation = covariance / (generated_power * master_power + 1e-8).sqrt()
    required = _MIN_RIDGE_CORRELATION - _CORRELATION_PER_COHERENCE * F.relu(_CLEAN_COHERENCE - mean_coherence)
    return (F.relu(required - correlation) * mean_contact.square()).mean()


def compute_identity_distances(bands: Tensor, quality: Tensor, is_same_finger: Tensor) -> Tensor:
    """Return d_id [B, B]: 1 minus the correlation of two crops' ridge detail, where both have ridges.

    Crops of one finger are aligned. Their distance is weighted by their common quality, so a poor print may differ.
    """
    signals = (bands * quality).flatten(1)
    weights = quality.flatten(1)
    power = (signals * bands.flatten(1)) @ weights.T
    distances = 1 - signals @ signals.T / (power * power.T + 1e-8).sqrt()
    return torch.where(is_same_finger, distances * (weights @ weights.T / weights.shape[1]), distances)


def extract_map_features(stacked_maps: Tensor) -> Tensor:
    """Describe every second cell of `stacked_maps` [N, 5, rows, columns] by its values and local differences.

    Returns:
        Features [N, features, cells]. The first seven are values, and the others are differences at two scales.
    """
    maps = AppearanceMaps(*stacked_maps.unbind(1))
    values = torch.stack([*maps, maps.mean_intensity, (maps.intensity_range + 0.05).log() * 0.3], dim=1)
    varying = torch.stack([*maps[:3], maps.coherence, maps.mean_intensity], dim=1)
    pooled = F.avg_pool2d(varying, 2)
    centres = varying[..., :-1:2, :-1:2]
    features = [
        values[..., :-1:2, :-1:2],
        centres - varying[..., 1::2, :-1:2],
        centres - varying[..., :-1:2, 1::2],
        pooled - F.avg_pool2d(F.pad(pooled, [1] * 4, mode="replicate"), 3, 1),
    ]
    return torch.cat(features, dim=1).flatten(2)


def compute_map_loss(
    generated: Tensor, real: Tensor, positions: Tensor, feature_stds: Tensor, rng: np.random.Generator
) -> Tensor:
    """Return the sliced Wasserstein distance (Rabin et al., 2011) between the cells of each pair of prints.

    Args:
        generated: The result of `extract_map_features`.
        real: The same for the real prints whose statistics conditioned them.
        positions: Features [N, C, cells] that shift the projections, so that cells are compared at like positions.
        feature_stds: Each feature's standard deviation in real prints.
        rng: The source of the projections.
    """
    feature_count = len(feature_stds)
    weights = torch.where(torch.arange(feature_count) < len(AppearanceMaps._fields) + 2, 1, _DIFFERENCE_FEATURE_WEIGHT)
    mixtures = F.normalize(sample_standard_normal(rng, _RANDOM_PROJECTION_COUNT, feature_count) * weights)
    directions = torch.cat([torch.eye(feature_count), mixtures]).to(real.device) / feature_stds
    position_weights = sample_standard_normal(rng, len(directions), positions.shape[1])
    position_weights *= (sample_standard_normal(rng, len(directions), 1) > 0) * _POSITION_WEIGHT
    shift = position_weights.to(real.device) @ positions
    actual, expected = (sort_last_dimension(directions @ features + shift) for features in (generated, real))
    return F.smooth_l1_loss(actual, expected, beta=0.2)
