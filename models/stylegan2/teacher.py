"""Simple prints that StyleGAN2 can learn by regression, because they are a function of its latents and noise.

Ridges are Gabor noise (Lagae et al., 2009): each cell of two coarse noise maps weights a wavelet that is aligned with
the ridge flow. Their sum is a continuous wave, with a minutia wherever the wavelets cancel.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common import latent_layout
from fpfactory.models.common.fields import compute_grid_coordinates, sample_smooth_field
from fpfactory.models.common.random_streams import LATENT_DIM, LatentSampler
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.finger.ridge_flow import sample_ridge_flow
from fpfactory.models.finger.traits import sample_default_traits

LAYOUT_CHANNEL_COUNT = 5  # cos 2θ and sin 2θ of the ridge flow, the ridge intensity, the valley intensity and pressure

# Lengths are in pixels at 500 dpi, and intensities run from -1 (black) to 1 (white).
_RIDGE_PERIOD_PX = 9.6
_WAVELET_SPACING_PX = 16
_CONTACT_OFFSET_STD_PX = 18
_CONTACT_HALF_WIDTH_PX = (110, 180)
_CONTACT_HALF_HEIGHT_PX = (140, 220)
_CONTACT_SHARPNESS = 8
_BACKGROUND_INTENSITY = (0.7, 0.95)
_VALLEY_INTENSITY = (0.15, 0.85)
_RIDGE_CONTRAST = (0.6, 1.1)  # the valley intensity minus the ridge intensity
_SHADING_STD = 0.1  # of the intensity within a print
_PRESSURE_STD = 0.35  # both between prints and within one
_RIDGE_SHARPNESS = 5  # of the transition from valley to ridge, for a wave of unit standard deviation
_WAVELET_STD_CELLS = 0.875  # a wider wavelet leaves fewer minutiae
_WAVELET_SIDE_CELLS = 4
_ODD_FADE_PER_RADIAN = 6  # the rate at which odd wavelets vanish as the flow approaches the vertical


def compute_wavelet_spacing(dpi: int) -> int:
    """Return the distance between wavelets, in pixels at `dpi`. It is a power of two, like a noise map's cell size."""
    return 1 << max(1, round(math.log2(_WAVELET_SPACING_PX * dpi / REFERENCE_DPI)))


def sample_teacher_layout(z_id: Tensor, z_app: Tensor, size: int, dpi: int) -> Tensor:
    """Sample the coarse maps that describe each print.

    Args:
        z_id: [N, LATENT_DIM]. It alone determines the ridge flow.
        z_app: [N, LATENT_DIM]. Both latents determine the other maps, for equation 1 of FPGAN-Control to disentangle.
        size: The side of the images, in pixels.
        dpi: The resolution of the images.

    Returns:
        [N, LAYOUT_CHANNEL_COUNT, cells, cells], with one cell for each wavelet.
    """
    cell_count = size // compute_wavelet_spacing(dpi)
    cell_size_px = round(compute_wavelet_spacing(dpi) * REFERENCE_DPI / dpi)
    extent = cell_count * cell_size_px
    angle = sample_ridge_flow(z_id, sample_default_traits(z_id), (extent, extent), cell_size_px).orientation
    sampler = LatentSampler((z_id + z_app) / math.sqrt(2), latent_layout.RIDGE_FLOW_RANGE[1], LATENT_DIM)
    x, y = compute_grid_coordinates(cell_count, extent, z_id.device)
    u = (x - sampler.sample_normal(0, _CONTACT_OFFSET_STD_PX)) / sampler.sample_uniform(*_CONTACT_HALF_WIDTH_PX)
    v = (y - sampler.sample_normal(0, _CONTACT_OFFSET_STD_PX)) / sampler.sample_uniform(*_CONTACT_HALF_HEIGHT_PX)
    contact = torch.sigmoid((1 - u.square() - v.square()) * _CONTACT_SHARPNESS)
    variation = sample_smooth_field(sampler, 3, cell_count)
    background = sampler.sample_uniform(*_BACKGROUND_INTENSITY)
    valley = torch.lerp(background, sampler.sample_uniform(*_VALLEY_INTENSITY) - _SHADING_STD * variation, contact)
    ridge = valley - sampler.sample_uniform(*_RIDGE_CONTRAST) * contact
    pressure = sampler.sample_normal(0, _PRESSURE_STD) + _PRESSURE_STD * variation
    return torch.stack([(2 * angle).cos(), (2 * angle).sin(), ridge, valley, pressure], dim=1)


def _compute_ridge_normals(layout: Tensor) -> Tensor:
    """Return unit vectors perpendicular to the ridges, [N, 2, H, W], with y ≥ 0."""
    angle = torch.atan2(layout[:, 1], layout[:, 0]) / 2
    return torch.stack([-angle.sin(), angle.cos()], dim=1)


def render_teacher_images(layout: Tensor, even_weights: Tensor, odd_weights: Tensor, dpi: int) -> Tensor:
    """Render the prints that `layout` describes.

    Args:
        layout: The result of `sample_teacher_layout`.
        even_weights: A noise map [N, 1, cells, cells] that weights each cell's even wavelet.
        odd_weights: The same for the odd wavelets.
        dpi: The resolution of the images.

    Returns:
        Images [N, size, size].
    """
    spacing = compute_wavelet_spacing(dpi)
    size = layout.shape[-1] * spacing
    window = _WAVELET_SIDE_CELLS * spacing
    tiling = {"kernel_size": window, "padding": (window - spacing) // 2, "stride": spacing}
    pixel_layout = F.interpolate(layout, size, mode="bilinear")

    # From here, tensors are [N, pixels of a window, wavelets].
    centre_x, centre_y = _compute_ridge_normals(layout).flatten(2).chunk(2, dim=1)
    pixel_x, pixel_y = F.unfold(_compute_ridge_normals(pixel_layout), **tiling).chunk(2, dim=1)
    x, y = torch.broadcast_tensors(*compute_grid_coordinates(window, window, layout.device))
    x = x.reshape(-1, 1)
    y = y.reshape(-1, 1)
    alignment = centre_x * pixel_x + centre_y * pixel_y
    # A wavelet bends with the flow: it uses the mean of the normals at its centre and at the pixel.
    distance = (centre_x * x + centre_y * y + (pixel_x * x + pixel_y * y) * alignment.sign()) / 2
    phase = distance * (2 * math.pi * REFERENCE_DPI / dpi / _RIDGE_PERIOD_PX)
    gaussian = torch.exp(-(x.square() + y.square()) / (2 * (_WAVELET_STD_CELLS * spacing) ** 2))
    envelope = gaussian / (_WAVELET_STD_CELLS * math.sqrt(math.pi))
    # The normal flips where the flow is vertical, which would make an odd wavelet's sign discontinuous.
    odd_fade = torch.tanh(_ODD_FADE_PER_RADIAN * centre_y)
    carrier = even_weights.flatten(2) * phase.cos() + odd_weights.flatten(2) * odd_fade * phase.sin()
    wave = F.fold(carrier * envelope * alignment.square(), size, **tiling)[:, 0]

    ridge, valley, pressure = pixel_layout[:, 2:].unbind(1)
    return torch.lerp(valley, ridge, torch.sigmoid(_RIDGE_SHARPNESS * wave + pressure))
