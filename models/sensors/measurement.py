"""Measures a sensor's prints: the platen, the window, and each print's contact outline and appearance statistics."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.capture.contact_outline import ContactOutline
from fpfactory.models.common.generator import from_uint8
from fpfactory.models.common.image_ops import apply_binomial_blur
from fpfactory.models.sensors.fitted_sensor import AppearanceStatistics
from fpfactory.models.sensors.platen import compute_window_distance, estimate_platen_image, estimate_sensor_window

_CELL_PX = 8
_CHUNK_SIZE = 16  # prints that are processed at a time
_MAX_PLATEN_SAMPLE_PIXELS = 24_000_000  # over the prints on which the platen is measured

# A cell has ridges if its ridge strength exceeds a fraction of the print's strong ridges, and a minimum.
_STRONG_RIDGE_QUANTILE = 0.85
_RIDGE_STRENGTH_FRACTION = 0.22
_MIN_RIDGE_STRENGTH = 0.004  # for intensities in [-1, 1]
# Ridges are detected one cell beyond their end, so the window and the outlines use only cells with covered neighbours.
_INTERIOR_COVERAGE = 0.99

_INTENSITY_TAIL = 0.06  # the fraction of a finger's pixels that is lighter than its valleys, or darker than its ridges
_BACKGROUND_CONTACT = -0.12  # below this contact value a finger does not affect the platen

_PERIOD_CROP_PX = 256
_MIN_PERIOD_PX = 6
_MAX_PERIOD_PX = 15

# The prior over outlines. Its mean applies where a print shows no outline, as when it fills the frame.
_OUTLINE_PRIOR_MEAN = (0, 0, 0, math.log(145), math.log(195), 0, 0, 0.02)
_OUTLINE_PRIOR_STD = (60, 70, 0.2, 0.25, 0.25, 0.04, 0.025, 0.025)
_FIT_STEP_COUNT = 60
_FIT_LEARNING_RATE = 0.15
_FIT_EDGE_STEEPNESS = (5, 16)  # at the first step and at the last
_CELL_LOSS_WEIGHT = 0.8  # against the prior


class SensorMeasurements(NamedTuple):
    """What `measure_sensor` measures on N prints."""

    platen: Tensor  # [H, W]
    window: Tensor  # the `side_distances` of `compute_window_distance`
    print_parameters: Tensor  # [N, ...]: each print's `ContactOutline`, then its `AppearanceStatistics`
    ridge_periods: Tensor  # [N], in pixels
    contact_mask: Tensor  # [N, rows, columns]: the cells of 8 px that a finger covers


def _pool_cells(images: Tensor, cell_px: int = _CELL_PX) -> Tensor:
    return F.avg_pool2d(images[:, None], cell_px, ceil_mode=True)[:, 0]


def _average_neighbourhood(maps: Tensor, side: int = 3) -> Tensor:
    return F.avg_pool2d(F.pad(maps[:, None], [side // 2] * 4, mode="replicate"), side, 1)[:, 0]


def _upsample_to_pixels(maps: Tensor, images: Tensor) -> Tensor:
    """Upsample `maps` from cells to the height and width of `images`."""
    height, width = images.shape[-2:]
    return F.interpolate(maps[:, None], scale_factor=_CELL_PX, mode="bilinear")[:, 0, :height, :width]


def _measure_gradient_strengths(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return each cell's coherent gradient strength (of one orientation) and its total gradient strength."""
    downsampled = _pool_cells(apply_binomial_blur(images), 2)
    gradient_y, gradient_x = torch.gradient(downsampled - _average_neighbourhood(downsampled, 5), dim=(1, 2))

    def average_over_cells(values: Tensor) -> Tensor:
        return _average_neighbourhood(_pool_cells(values, _CELL_PX // 2))

    cos = average_over_cells(gradient_x.square() - gradient_y.square())
    sin = average_over_cells(2 * gradient_x * gradient_y)
    energy = average_over_cells(gradient_x.square() + gradient_y.square())
    return torch.hypot(cos, sin).sqrt(), energy.sqrt()


def _fill_gaps(mask: Tensor, axis: int) -> Tensor:
    """Set every cell of `mask` between the first and the last that is set along `axis`."""
    return (mask.cumsum(axis) > 0) & (mask.flip(axis).cumsum(axis).flip(axis) > 0)


def _detect_contact_cells(images: Tensor, median_image: Tensor) -> Tensor:
    """Return the cells that a finger covers. An edge of `median_image` is in every print, so it is not a ridge."""
    strength = torch.minimum(
        _measure_gradient_strengths(images)[0], _measure_gradient_strengths(images - median_image)[0]
    )
    strong_ridges = strength.flatten(1).quantile(_STRONG_RIDGE_QUANTILE, dim=1)
    threshold = (_RIDGE_STRENGTH_FRACTION * strong_ridges).clamp(min=_MIN_RIDGE_STRENGTH)
    has_ridges = strength > threshold[:, None, None]
    has_ridges &= _average_neighbourhood(_average_neighbourhood(has_ridges.float(), 7).gt(0.5).float(), 3) > 0
    return _fill_gaps(has_ridges, 1) & _fill_gaps(has_ridges, 2)  # includes blots and dry patches


@torch.enable_grad()
def _fit_outlines(contact_mask: Tensor, window_mask: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Fit the parameters [N, ...] of a `ContactOutline` to each `contact_mask`, within `window_mask`."""
    contact_mask, window_mask, x, y = (cells[:, ::2, ::2].float() for cells in (contact_mask, window_mask, x, y))
    prior_mean = x.new_tensor(_OUTLINE_PRIOR_MEAN)
    prior_std = x.new_tensor(_OUTLINE_PRIOR_STD)
    z_scores = x.new_zeros(len(contact_mask), len(prior_mean))
    weights = contact_mask / contact_mask.sum((1, 2), keepdim=True).clamp(min=1)
    for centre_index, radius_index, coordinates in ((0, 3, x), (1, 4, y)):  # start from the ellipse of equal moments
        centre = (weights * coordinates).sum((1, 2), keepdim=True)
        radius = 2 * (weights * (coordinates - centre).square()).sum((1, 2)).sqrt().clamp(min=_CELL_PX)
        z_scores[:, centre_index] = centre.flatten() / prior_std[centre_index]
        z_scores[:, radius_index] = (radius.log() - prior_mean[radius_index]) / prior_std[radius_index]
    optimizer = torch.optim.Adam([z_scores.requires_grad_()], _FIT_LEARNING_RATE, betas=(0.7, 0.95))
    steepnesses = torch.linspace(*_FIT_EDGE_STEEPNESS, _FIT_STEP_COUNT).tolist()
    learning_rates = torch.linspace(_FIT_LEARNING_RATE, _FIT_LEARNING_RATE / 10, _FIT_STEP_COUNT).tolist()
    for steepness, learning_rate in zip(steepnesses, learning_rates, strict=True):
        outline = ContactOutline.from_parameters(prior_mean + prior_std * z_scores)
        radius = outline.compute_normalized_radius(*outline.to_local_coordinates(x, y))
        predicted_mask = torch.sigmoid((1 - radius) * steepness)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.zero_grad()
        mask_loss = _CELL_LOSS_WEIGHT * ((predicted_mask - contact_mask).square() * window_mask).sum()
        (mask_loss + z_scores.square().sum() / 2).backward()
        optimizer.step()
    return prior_mean + prior_std * z_scores.detach()


def _measure_intensity_extremes(images: Tensor, cell_mask: Tensor) -> Tensor:
    """Return the ridge and valley intensities [2, N, 1, 1] within `cell_mask`, or of the image if that is empty."""
    stride = _CELL_PX // 2
    pixels = images[:, stride::stride, stride::stride]
    mask = _upsample_to_pixels(cell_mask.float(), images)[:, stride::stride, stride::stride] > 0.5
    intensities = torch.where(mask | ~mask.any((1, 2), keepdim=True), pixels, torch.nan).flatten(1)
    quantiles = intensities.new_tensor([_INTENSITY_TAIL, 1 - _INTENSITY_TAIL])
    return intensities.nanquantile(quantiles, dim=1)[..., None, None]


def _measure_appearance(images: Tensor, contact: Tensor, window_mask: Tensor, platen: Tensor) -> Tensor:
    """Return the fields of each image's `AppearanceStatistics`, [N, fields]."""
    finger_mask = contact > 0.1
    centre_mask = contact > 0.5
    background_mask = contact < _BACKGROUND_CONTACT
    halo_mask = (contact < 0) & (contact > 2 * _BACKGROUND_CONTACT)

    def compute_mean(values: Tensor, mask: Tensor, prior: Tensor | float = 0.0) -> Tensor:
        """Average `values` over `mask` within the window. `prior` counts as one more cell."""
        weight = mask * window_mask
        return ((values * weight).sum((1, 2), keepdim=True) + prior) / (weight.sum((1, 2), keepdim=True) + 1)

    def compute_std(values: Tensor) -> Tensor:
        return compute_mean((values - compute_mean(values, finger_mask)).square(), finger_mask).sqrt()

    intensity = _average_neighbourhood(_pool_cells(images))
    detail = images - _upsample_to_pixels(intensity, images)
    contrast = _average_neighbourhood(_pool_cells(detail.square())).sqrt() + 0.005
    noise_level = _pool_cells((images - apply_binomial_blur(images)).square()).sqrt() + 0.002
    coherent_strength, total_strength = _measure_gradient_strengths(images)
    mean_intensity = compute_mean(intensity, finger_mask, intensity.mean((1, 2), keepdim=True))
    mean_contrast = compute_mean(contrast, finger_mask, 0.1)
    platen_offset = _pool_cells(images - platen)
    ridge_intensity, valley_intensity = _measure_intensity_extremes(images, finger_mask & window_mask)
    intensity_range = valley_intensity - ridge_intensity + 0.01
    statistics = AppearanceStatistics(
        valley_intensity=valley_intensity,
        log_intensity_range=intensity_range.log(),
        ridge_coverage=((valley_intensity - mean_intensity) / intensity_range).clamp(0, 1),
        relative_contrast=(mean_contrast / intensity_range).clamp(max=0.5),
        intensity_std=compute_std(intensity),
        contrast_variation=compute_std(contrast) / mean_contrast,
        log_noise_level=(compute_mean(noise_level, finger_mask, 0.02) / mean_contrast).log(),
        coherence=compute_mean(coherent_strength / (total_strength + 1e-4), finger_mask),
        centre_intensity_offset=compute_mean(intensity - mean_intensity, centre_mask),
        centre_contrast_offset=compute_mean(contrast / mean_contrast - 1, centre_mask),
        background_offset=compute_mean(platen_offset, background_mask),
        log_background_noise_level=compute_mean(noise_level, background_mask, 0.005).log(),
        halo_offset=compute_mean(platen_offset, halo_mask),
    )
    return torch.cat(statistics, dim=1)[..., 0]


def measure_ridge_periods(images: Tensor) -> Tensor:
    """Return the mean ridge period [N] at the centre of each of `images` [N, H, W], in pixels."""
    top, left = (max(0, side - _PERIOD_CROP_PX) // 2 for side in images.shape[1:])
    crops = images[:, top : top + _PERIOD_CROP_PX, left : left + _PERIOD_CROP_PX]
    power = torch.fft.rfft2(crops - crops.mean((1, 2), keepdim=True)).abs().square()
    frequency_y = torch.fft.fftfreq(crops.shape[1])
    frequency_x = torch.fft.rfftfreq(crops.shape[2])
    period = 1 / torch.hypot(frequency_y[:, None], frequency_x).clamp(min=1e-3).to(images.device)
    weight = (power**1.5 / period**3 + 1e-9) * ((period > _MIN_PERIOD_PX) & (period < _MAX_PERIOD_PX))
    return ((weight * period.log()).sum((1, 2)) / weight.sum((1, 2))).exp()


def measure_sensor(prints: Tensor) -> SensorMeasurements:
    """Measure one sensor.

    Args:
        prints: The sensor's prints, uint8 [N, H, W] at 500 dpi.

    Returns:
        Its platen and window, and the parameters and the ridge period of each print.
    """
    chunks = prints.split(_CHUNK_SIZE)
    sample_stride = math.ceil(prints.numel() / _MAX_PLATEN_SAMPLE_PIXELS)
    sample_images = from_uint8(prints[::sample_stride])
    median_image = sample_images.median(0).values
    contact_mask = torch.cat([_detect_contact_cells(from_uint8(chunk), median_image) for chunk in chunks])
    y, x = (
        (torch.arange(cell_count) + 0.5) * _CELL_PX - side / 2
        for cell_count, side in zip(contact_mask.shape[1:], prints.shape[1:], strict=True)
    )
    x, y = torch.broadcast_tensors(x.view(1, 1, -1), y.view(1, -1, 1))

    interior_mask = _average_neighbourhood(contact_mask.float()) > _INTERIOR_COVERAGE
    window = estimate_sensor_window(interior_mask, x, y)
    window_distance = compute_window_distance(window, x, y)
    window_mask = window_distance > 0
    outline_parameters = _fit_outlines(interior_mask, window_mask, x, y)
    outline = ContactOutline.from_parameters(outline_parameters)
    contact = 1 - outline.compute_normalized_radius(*outline.to_local_coordinates(x, y))

    covered_mask = ((contact > _BACKGROUND_CONTACT) | contact_mask)[::sample_stride]
    platen = estimate_platen_image(
        sample_images,
        _upsample_to_pixels(covered_mask.float(), sample_images) < 0.5,
        _upsample_to_pixels(window_distance, sample_images)[0],
    )
    statistics = [
        _measure_appearance(from_uint8(chunk), chunk_contact, window_mask, platen)
        for chunk, chunk_contact in zip(chunks, contact.split(_CHUNK_SIZE), strict=True)
    ]
    return SensorMeasurements(
        platen=platen,
        window=window,
        print_parameters=torch.cat([outline_parameters, torch.cat(statistics)], dim=1),
        ridge_periods=torch.cat([measure_ridge_periods(from_uint8(chunk)) for chunk in chunks]),
        contact_mask=interior_mask,
    )
