"""The low-frequency maps that condition the texture network, and their measurement on real prints."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.fields import CELL_SIZE_PX
from fpfactory.models.common.image_ops import apply_binomial_blur, interpolate_images

MAP_CELL_PX = 8
MAP_CELL_RATIO = MAP_CELL_PX // CELL_SIZE_PX
_SMOOTHING_SIGMA_PX = 5.5  # attenuates a ridge period of 14 px to 5%
_EXTREMUM_WINDOW = 5  # at half resolution, which spans one ridge period
_CONTACT_SIGMA_CELLS = 0.7
_MIN_INTENSITY_RANGE = 0.02


class AppearanceMaps(NamedTuple):
    """The channels of maps [N, 5, rows, columns]. Intensities run from -1 to 1."""

    valley_intensity: Tensor  # the local maximum
    intensity_range: Tensor  # the local maximum minus the local minimum
    ridge_coverage: Tensor  # the position of the local mean in that range: 0 at the maximum, 1 at the minimum
    contact: Tensor  # 1 under the finger and 0 elsewhere
    coherence: Tensor  # of the gradients' orientation: near 1 for clean ridges, and lower for broken ones

    @property
    def mean_intensity(self) -> Tensor:
        return self.valley_intensity - self.intensity_range * self.ridge_coverage


def clamp_appearance_maps(maps: Tensor) -> Tensor:
    minimum, maximum = maps.new_tensor([[-1, 0, 0, 0, 0], [1, 2, 1, 1, 1]])[..., None, None]
    return maps.clamp(minimum, maximum)


def _apply_gaussian_blur(maps: Tensor, sigma: float) -> Tensor:
    """Blur each channel of `maps` [N, C, H, W]."""
    radius = round(2.5 * sigma)
    taps = torch.exp(-(torch.arange(-radius, radius + 1, device=maps.device) / sigma).square() / 2)
    blurred = F.pad(maps, [radius] * 4, mode="replicate").flatten(0, 1)[None]
    kernel = (taps / taps.sum()).expand(blurred.shape[1], 1, 1, -1)
    blurred = F.conv2d(blurred, kernel, groups=len(kernel))
    return F.conv2d(blurred, kernel.mT, groups=len(kernel)).view(maps.shape)


def reduce_to_map_cells(maps: Tensor, sample_px: int) -> Tensor:
    """Low-pass filter `maps` [N, C, H, W], whose samples are `sample_px` apart, and pool them to MAP_CELL_PX."""
    blurred = _apply_gaussian_blur(maps, _SMOOTHING_SIGMA_PX / sample_px)
    return F.avg_pool2d(blurred, MAP_CELL_PX // sample_px, ceil_mode=True)


def expand_to_canvas_cells(maps: Tensor, grid_shape: torch.Size | tuple[int, int]) -> Tensor:
    """Upsample `maps` [N, C, rows, columns] from MAP_CELL_PX to a canvas's cells."""
    return interpolate_images(maps, factor=MAP_CELL_RATIO)[..., : grid_shape[0], : grid_shape[1]]


def compute_platen_detail(platen_intensity: Tensor) -> Tensor:
    """Return the part of `platen_intensity` [N, rows, columns], over a canvas's cells, that the maps cannot hold."""
    coarse = reduce_to_map_cells(platen_intensity[:, None], CELL_SIZE_PX)
    return platen_intensity - expand_to_canvas_cells(coarse, platen_intensity.shape[1:])[:, 0]


def _measure_coherence(images: Tensor) -> Tensor:
    """Average the coherence of small windows, so that the curvature at a core does not lower it."""
    gradient_y, gradient_x = torch.gradient(apply_binomial_blur(images), dim=(1, 2))
    products = [gradient_x**2 - gradient_y**2, 2 * gradient_x * gradient_y, gradient_x**2 + gradient_y**2]
    cos, sin, energy = _apply_gaussian_blur(F.avg_pool2d(torch.stack(products, dim=1), 4), 1.0).split(1, dim=1)
    return reduce_to_map_cells(torch.hypot(cos, sin) / (energy + 1e-5), 4)


def measure_appearance_maps(images: Tensor, contact_mask: Tensor) -> Tensor:
    """Measure the `AppearanceMaps` of real prints.

    Args:
        images: [N, H, W] without the platen's detail. H and W are multiples of MAP_CELL_PX.
        contact_mask: The cells [N, H / MAP_CELL_PX, W / MAP_CELL_PX] that the finger covers.

    Returns:
        The maps [N, 5, H / MAP_CELL_PX, W / MAP_CELL_PX].
    """

    def compute_local_maximum(values: Tensor) -> Tensor:
        maxima = F.max_pool2d(F.max_pool2d(values[:, None], 2), _EXTREMUM_WINDOW, 1, _EXTREMUM_WINDOW // 2)
        return reduce_to_map_cells(maxima, 2)

    valley_intensity = compute_local_maximum(images)
    intensity_range = valley_intensity + compute_local_maximum(-images)
    mean_intensity = reduce_to_map_cells(F.avg_pool2d(images[:, None], 2), 2)
    maps = AppearanceMaps(
        valley_intensity=valley_intensity,
        intensity_range=intensity_range,
        ridge_coverage=(valley_intensity - mean_intensity) / (intensity_range + _MIN_INTENSITY_RANGE),
        contact=_apply_gaussian_blur(contact_mask[:, None].float(), _CONTACT_SIGMA_CELLS),
        coherence=_measure_coherence(images),
    )
    return clamp_appearance_maps(torch.cat(maps, dim=1))
