"""Degradations beyond a generator's, so that a network trains on worse prints than it will receive.

Images are [N, S, S], from -1 (black) to 1 (white). Every step processes its crops as a batch on their device.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.augmentation.background_images import BACKGROUND_PAGE_COUNT, render_background_page
from fpfactory.models.augmentation.crops import TrainingCrops, sample_crop_coordinates, sample_training_crops
from fpfactory.models.augmentation.primitives import (
    RIDGE_WINDOW_PX,
    CropSelector,
    compute_local_max,
    compute_local_mean,
    sample_coarse_noise,
    sample_line_distance,
)
from fpfactory.models.augmentation.sensor import apply_sensor_degradations
from fpfactory.models.augmentation.skin import apply_skin_degradations
from fpfactory.models.common.fields import compute_grid_coordinates
from fpfactory.models.common.image_ops import to_sampling_grid
from fpfactory.models.common.random_streams import LatentSampler

DEFAULT_PAGE_SHARE = 0.07
_CROP_LATENT_DIM = 96  # random numbers for the geometry of each crop

_OCCLUSION_PROBABILITY = 0.2
_MAX_OCCLUSION_NOISE_PX = 14
_MAX_OCCLUSION_SOFTNESS_PX = 24
_SUPERVISION_MARGIN_PX = 16
_BACKGROUND_INTENSITY = (-0.2, 1.4)

_RESIDUE_PROBABILITY = 0.25
_MAX_RESIDUE = 0.2
_MIN_COVERAGE_FOR_RESIDUE = 0.3  # without a print over it, a previous print's residue would be a faint print

_CLUTTER_PROBABILITY = 0.14
_FORM_PROBABILITY = 0.08  # of printed marks around the finger
_INVERTED_PAGE_PROBABILITY = 0.25
_PAGE_OPACITY = (0.0, 1.4)
_MAX_CLUTTER_OPACITY = 0.9

_WINDOW_PROBABILITY = 0.1
_WINDOW_HALF_WIDTH_PX = (36, 80)
_WINDOW_ASPECT_RATIO = (0.8, 1.6)


class DegradedCrops(NamedTuple):
    """N crops as a network receives them. The masks are [N, 1, S, S], like `images`."""

    images: Tensor
    visibility_mask: Tensor  # 1 where ridges are still visible
    supervision_mask: Tensor  # 1 where `truth.clean` is valid, which may extend a little beyond `visibility_mask`
    truth: TrainingCrops  # before the degradations


def _apply_occlusion(crops: TrainingCrops, images: Tensor, sampler: LatentSampler) -> tuple[Tensor, Tensor, Tensor]:
    """Erase `images` beyond a random edge, where the finger lifts off or the scan ends.

    Returns:
        The images, the visibility mask and the supervision mask.
    """
    side = images.shape[-1]
    distance = sample_line_distance(sampler, sampler.sample_uniform(0, 2 * math.pi), side)
    distance = distance - side * (2.2 - 2 * sampler.sample_bernoulli(_OCCLUSION_PROBABILITY))
    is_finger_edge = sampler.sample_bernoulli(0.7)  # otherwise it is the straight, sharp edge of a scan
    edge_noise_px = is_finger_edge * sampler.sample_uniform(0, _MAX_OCCLUSION_NOISE_PX)
    distance = distance + edge_noise_px * sample_coarse_noise(sampler, side)
    softness_px = 1 + is_finger_edge * sampler.sample_uniform(0, _MAX_OCCLUSION_SOFTNESS_PX)
    occlusion_mask = (0.85 + distance / softness_px).clamp(0, 1)
    scan_background = sampler.sample_uniform(*_BACKGROUND_INTENSITY).clamp(max=1)
    print_background = compute_local_max(images, RIDGE_WINDOW_PX).mean((1, 2), True)
    background = torch.lerp(scan_background, print_background, is_finger_edge)
    images = torch.lerp(images, background.expand_as(images), torch.maximum(occlusion_mask, 1 - crops.frame_mask))
    return images, crops.mask * (distance < 0), crops.mask * (distance < _SUPERVISION_MARGIN_PX)


def _add_residue(sampler: LatentSampler, images: Tensor, previous_prints: Tensor, visibility_mask: Tensor) -> Tensor:
    previous_ridges = previous_prints - compute_local_max(previous_prints, RIDGE_WINDOW_PX)
    residue = previous_ridges * images.std((1, 2), keepdim=True) * sampler.sample_uniform(0, _MAX_RESIDUE)
    return images + residue * (visibility_mask.mean((1, 2), keepdim=True) > _MIN_COVERAGE_FOR_RESIDUE)


def _overlay_pages(
    rng: np.random.Generator, opacity_range: tuple[float, float], sampler: LatentSampler, images: Tensor, mask: Tensor
) -> Tensor:
    """Darken `images` within `mask` by a random crop of an image without a finger."""
    page_indices = rng.integers(BACKGROUND_PAGE_COUNT, size=len(images)).tolist()
    pages = torch.stack([render_background_page(index, images.device) for index in page_indices])
    coordinates = sample_crop_coordinates(sampler, images.shape[-1], pages.device)
    grid = to_sampling_grid(*coordinates) * (2 / pages.shape[-1]) + sampler.sample_uniform(-0.25, 0.25)[..., None]
    marks = F.grid_sample(pages[:, None] / 255, grid, "bicubic", "reflection", align_corners=False)[:, 0].clamp(0, 1)
    marks = torch.lerp(marks, 1 - marks, sampler.sample_bernoulli(_INVERTED_PAGE_PROBABILITY))
    return (images + 1) * (1 - sampler.sample_uniform(*opacity_range).clamp(max=1) * mask * marks) - 1


def _add_backgrounds(images: Tensor, visibility_mask: Tensor, selector: CropSelector, page_share: float) -> Tensor:
    """Replace some `images` with pages, and add clutter and forms to others, in place. Return 1 where a finger is."""
    full_mask = images.new_ones(len(images), 1, 1)
    finger_mask = full_mask.clone()

    def replace_with_page(sampler: LatentSampler, prints: Tensor, rows: Tensor) -> Tensor:
        finger_mask[rows] = 0
        blank_pages = sampler.sample_uniform(*_BACKGROUND_INTENSITY).clamp(max=1).expand_as(prints)
        return _overlay_pages(selector.rng, _PAGE_OPACITY, sampler, blank_pages, full_mask[rows])

    all_rows = torch.arange(len(images), device=images.device)
    selector.apply(page_share, replace_with_page, images, all_rows, is_scaled=False)
    add_clutter = functools.partial(_overlay_pages, selector.rng, (0, _MAX_CLUTTER_OPACITY))
    selector.apply(_CLUTTER_PROBABILITY, add_clutter, images, full_mask)
    add_form = functools.partial(_overlay_pages, selector.rng, (0.5, _PAGE_OPACITY[1]))
    surround_mask = 1 - compute_local_mean(visibility_mask) * finger_mask
    selector.apply(_FORM_PROBABILITY, add_form, images, surround_mask, is_scaled=False)
    return finger_mask


def _apply_sensor_window(images: Tensor, sampler: LatentSampler) -> tuple[Tensor, Tensor]:
    """Replace the surround of a small sensor's window with one grey level. Return the images and the window."""
    x, y = compute_grid_coordinates(images.shape[-1], images.shape[-1], images.device)
    is_whole = sampler.sample_bernoulli(_WINDOW_PROBABILITY) == 0
    half_width = sampler.sample_uniform(*_WINDOW_HALF_WIDTH_PX)
    half_height = half_width * sampler.sample_uniform(*_WINDOW_ASPECT_RATIO)
    is_inside = is_whole | ((x.abs() < half_width) & (y.abs() < half_height))
    return torch.where(is_inside, images, sampler.sample_uniform(-1.4, 1.8).clamp(-1, 1)), is_inside


def sample_degraded_crops(
    batch: Mapping[str, Tensor],
    side: int,
    scale: float,
    crops_per_print: int,
    rng: np.random.Generator,
    strength: float = 1,
    page_share: float = DEFAULT_PAGE_SHARE,
) -> DegradedCrops:
    """Crop and degrade prints.

    Args:
        batch: As for `sample_training_crops`, with the label "reversed". The crops of such prints get dark ridges.
        side: The side of a crop in pixels, a multiple of 16.
        scale: The resolution of `batch` divided by 500 dpi.
        crops_per_print: The number of crops of each print.
        rng: The source of all randomness.
        strength: A multiplier of the degradations' probabilities.
        page_share: The fraction of crops that are replaced by a page without a finger.

    Returns:
        The crops, with those of one print adjacent.
    """
    pixels = torch.where(batch["reversed"].view(-1, 1, 1, 1), 255 - batch["image"], batch["image"])
    crop_count = len(pixels) * crops_per_print
    selector = CropSelector(rng, crop_count, strength, pixels.device)
    geometry_sampler = selector.create_sampler(crop_count, _CROP_LATENT_DIM)
    crops = sample_training_crops({**batch, "image": pixels}, side, scale, crops_per_print, geometry_sampler)

    sampler = selector.create_sampler(crop_count)
    images = apply_skin_degradations(crops, selector)
    images, visibility_mask, supervision_mask = _apply_occlusion(crops, images, sampler)
    previous_prints = images.roll(crop_count // 2 + 1, 0).transpose(1, 2)
    selector.apply(_RESIDUE_PROBABILITY, _add_residue, images, previous_prints, visibility_mask)
    finger_mask = _add_backgrounds(images, visibility_mask, selector, page_share)
    images, is_in_window = _apply_sensor_window(apply_sensor_degradations(images, selector), sampler)
    remaining_mask = is_in_window * finger_mask
    masks = [(mask * remaining_mask)[:, None] for mask in (visibility_mask, supervision_mask)]
    return DegradedCrops(images[:, None], masks[0], masks[1], crops)
