"""A latent print: a faint, smeared part of a plain print, on a cluttered surface.

Some have reversed polarity, and some are overlapped by a second print.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.capture.capture_types import CaptureType, PlainGeometry, RenderedPrints
from fpfactory.models.capture.second_print import render_second_print
from fpfactory.models.capture.surfaces import render_surface
from fpfactory.models.common import latent_layout
from fpfactory.models.common.image_ops import apply_separable_filter, crop_windows, resize_maps
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.common.row_groups import find_rows
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import AppearanceParameters

_RADIUS_FRACTION = (0.62, 0.9)  # of the plain print's
_OUTLINE_NOISE = 0.06
_NOISE_SIGMA_CELLS = 5.0
_CUT_DISTANCE_PX = (25, 130)
_CUT_SOFTNESS_PX = 90
_CONTRAST = (0.45, 0.8)
_CONTRAST_NOISE = 0.25
_PRESSURE_REDUCTION = (0.0, 0.25)
_SPECKLE = 0.2
_BLOTCH = 0.15
_SMEAR_PROBABILITY = 0.5
_SMEAR_LENGTH_PX = (5, 14)
_SMEAR_TAP_COUNT = 7

_REVERSED_PROBABILITY = 0.2
_REVERSED_MEAN_INTENSITY = (-0.6, -0.3)
_OVERLAPPED_PROBABILITY = 0.2

# Where a minutia is usable.
_MAX_USABLE_SMEAR = 0.5
_MIN_CONTRAST_TO_CLUTTER = 2.0  # the ridge contrast divided by the local standard deviation of the clutter
_CLUTTER_WINDOW_CELLS = 5  # two ridge periods


def _sample_variants(sampler: LatentSampler) -> tuple[Tensor, Tensor]:
    """Return whether each print [N] is reversed, and whether it is overlapped, from the start of SURFACE_RANGE."""
    is_reversed = sampler.sample_bernoulli(_REVERSED_PROBABILITY).flatten() > 0
    is_overlapped = sampler.sample_bernoulli(_OVERLAPPED_PROBABILITY).flatten() > 0
    return is_reversed, is_overlapped


def _compute_smear_shifts(length: Tensor, angle: Tensor) -> Tensor:
    """Return the row and column shifts [N, taps, 2] of taps that divide a line of `length` at `angle` [N, 1, 1]."""
    taps = torch.arange(_SMEAR_TAP_COUNT, device=length.device)[:, None] - _SMEAR_TAP_COUNT // 2
    # Stepping inwards from both ends rounds as `torch.linspace` does.
    steps_from_end = _SMEAR_TAP_COUNT // 2 - taps.abs()
    offsets = taps.sign() * (length / 2 - length / (_SMEAR_TAP_COUNT - 1) * steps_from_end)
    return (offsets * torch.cat([angle.double().sin(), angle.double().cos()], dim=2)).round().long()


def _apply_motion_blur(images: Tensor, shifts: Tensor, max_shift: int) -> Tensor:
    """Average each of `images` over its `shifts` [N, taps, 2], replicating its border."""
    padded = F.pad(images[:, None], [max_shift] * 4, mode="replicate")[:, 0]
    total = torch.zeros_like(images)
    for corners in (shifts + max_shift).unbind(1):
        total += crop_windows(padded, corners, (images.shape[1], images.shape[2]))
    return total / _SMEAR_TAP_COUNT


def _compute_local_mean(images: Tensor, canvas: Canvas) -> Tensor:
    """Average raster `images` over a window around each cell, from the pixels at the cells' centres."""
    taps = images.new_full((_CLUTTER_WINDOW_CELLS,), 1 / _CLUTTER_WINDOW_CELLS)
    return apply_separable_filter(resize_maps(images, canvas.grid_shape), taps, taps)


def _find_usable_cells(prints: RenderedPrints, reflectance: Tensor, clutter: Tensor, canvas: Canvas) -> Tensor:
    """Return the cells that are not smeared, and whose ridges are stronger than `clutter`, the image without them."""
    clutter_variance = _compute_local_mean(clutter.square(), canvas) - _compute_local_mean(clutter, canvas).square()
    contrast = prints.contrast * (1 - prints.smear) * _compute_local_mean(reflectance, canvas)
    is_distinct = contrast > _MIN_CONTRAST_TO_CLUTTER * clutter_variance.clamp(min=0).sqrt()
    return is_distinct & (prints.smear < _MAX_USABLE_SMEAR)


def _apply_smear(sampler: LatentSampler, prints: RenderedPrints, canvas: Canvas) -> Tensor:
    """Return a copy of the images of `prints`, in which the smeared cells have motion blur."""
    raster_scale = max(canvas.scale, 1.0)
    length = sampler.sample_uniform(*_SMEAR_LENGTH_PX) * raster_scale
    angle = sampler.sample_uniform(0, math.pi)
    images = prints.images.clone()
    if (rows := find_rows(prints.smear.amax((1, 2)) > 0)) is not None:
        shifts = _compute_smear_shifts(length[rows], angle[rows])
        sharp = images[rows]
        blurred = _apply_motion_blur(sharp, shifts, math.ceil(_SMEAR_LENGTH_PX[1] * raster_scale / 2))
        images[rows] = sharp.lerp_(blurred, canvas.resample_cells_to_raster(prints.smear[rows]))
    return images


def _composite_on_surface(prints: RenderedPrints, z_control: Tensor, canvas: Canvas) -> tuple[Tensor, Tensor]:
    """Apply `LatentCapture.postprocess_images` to one batch."""
    sampler = LatentSampler(z_control, *latent_layout.SURFACE_RANGE)
    is_reversed, is_overlapped = _sample_variants(sampler)
    brightness = _apply_smear(sampler, prints, canvas).clamp_(-1, 1).add_(1)
    reversed_mean = sampler.sample_uniform(*_REVERSED_MEAN_INTENSITY)
    reflectance = render_surface(sampler, (brightness.shape[1], brightness.shape[2]), max(canvas.scale, 1.0))
    mean_brightness = brightness.mean((1, 2), keepdim=True)
    clutter = mean_brightness * reflectance
    if (rows := find_rows(is_overlapped)) is not None:
        with sampler.select_rows(rows) as branch:
            second_print = render_second_print(branch, RenderedPrints(*(field[rows] for field in prints)), canvas)
        brightness[rows] = (brightness[rows] - second_print).clamp_(min=0)
        clutter[rows] = (mean_brightness[rows] - second_print).mul_(reflectance[rows])
    images = brightness.mul_(reflectance).sub_(1)
    if (rows := find_rows(is_reversed)) is not None:
        positive = images[rows]
        images[rows] = (reversed_mean[rows] + positive.mean((1, 2), keepdim=True)).clamp(max=0) - positive
    return images, _find_usable_cells(prints, reflectance, clutter, canvas)


class LatentCapture(CaptureType):
    uses_platen = False
    default_labels = {"reversed": False, "overlapped": False, "usable_minutiae": -1}

    def compute_geometry(self, plain: PlainGeometry, z_control: Tensor, canvas: Canvas) -> tuple[Tensor, Tensor]:
        sampler = LatentSampler(z_control, *latent_layout.CAPTURE_GEOMETRY_RANGE)
        angle = sampler.sample_uniform(0, 2 * math.pi)
        cut_distance = sampler.sample_uniform(*_CUT_DISTANCE_PX) - plain.u * angle.cos() - plain.v * angle.sin()
        shrunken_contact = 1 - (1 - plain.contact) / sampler.sample_uniform(*_RADIUS_FRACTION)
        contact = torch.minimum(shrunken_contact, cut_distance / _CUT_SOFTNESS_PX)
        return contact + _OUTLINE_NOISE * canvas.sample_noise_texture(sampler, _NOISE_SIGMA_CELLS), plain.warp

    def adjust_appearance(
        self, appearance: AppearanceParameters, z_control: Tensor, canvas: Canvas
    ) -> tuple[AppearanceParameters, Tensor]:
        sampler = LatentSampler(z_control, *latent_layout.CAPTURE_APPEARANCE_RANGE)
        noise = canvas.sample_noise_texture(sampler, _NOISE_SIGMA_CELLS)
        contrast = (sampler.sample_uniform(*_CONTRAST) * (1 + _CONTRAST_NOISE * noise)).clamp(0, 1)
        smear = (canvas.sample_smooth_field(sampler, 4) * sampler.sample_bernoulli(_SMEAR_PROBABILITY)).clamp(0, 1)
        appearance = appearance._replace(
            pressure=appearance.pressure - sampler.sample_uniform(*_PRESSURE_REDUCTION),
            foreground_intensity=torch.lerp(appearance.background_intensity, appearance.foreground_intensity, contrast),
            speckle=appearance.speckle + _SPECKLE,
            blotch=appearance.blotch + _BLOTCH,
        )
        return appearance, smear

    def postprocess_images(self, prints: RenderedPrints, z_control: Tensor, canvas: Canvas) -> tuple[Tensor, Tensor]:
        if z_control.is_cuda:
            return _composite_on_surface(prints, z_control, canvas)
        # On a CPU one image fits the cache, and its rounding does not depend on the rest of the batch.
        rows = zip(z_control.split(1), *(field.split(1) for field in prints), strict=True)
        results = [_composite_on_surface(RenderedPrints(*fields), latents, canvas) for latents, *fields in rows]
        images, is_usable = map(torch.cat, zip(*results, strict=True))
        return images, is_usable

    def compute_labels(self, z_control: Tensor, usable_minutiae_counts: Tensor) -> dict[str, Tensor]:
        is_reversed, is_overlapped = _sample_variants(LatentSampler(z_control, *latent_layout.SURFACE_RANGE))
        return {"reversed": is_reversed, "overlapped": is_overlapped, "usable_minutiae": usable_minutiae_counts}


CAPTURE_TYPE = LatentCapture()
