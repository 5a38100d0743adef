"""Fine detail that is fixed on a finger. Each sensor weights its layers differently."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from fpfactory.models.common import latent_layout
from fpfactory.models.common.fields import blur_spectrum, get_white_noise_spectrum, upsample_cells
from fpfactory.models.common.image_ops import crop_windows, resize_maps
from fpfactory.models.common.random_streams import LatentSampler, create_rng
from fpfactory.models.finger.master import MasterPrints

SKIN_DETAIL_LAYERS = ("roughness", "breaks", "beads", "pores", "specks", "wrinkles")

_ATLAS_SIDE = 1024  # every finger's detail is a window on one atlas
_BEAD_SIGMAS_PX = (1.3, 3.0)  # a dry ridge breaks into beads about one period apart
_BREAK_SIGMAS_PX = (1.4, 12.0)
_ANGULAR_HARMONICS = (1.5, 0.7)  # of the filter that elongates noise across the ridges
_SPECK_THRESHOLD = 1.8  # in standard deviations of the beads

_WRINKLE_COUNT = 340
_POINTS_PER_WRINKLE = 400
_WRINKLE_SIGMA_PX = 1.2
_WRINKLE_LENGTH_PX = (25, 220)
_WRINKLE_ANGLE_STD = 0.35
_VERTICAL_WRINKLE_PROBABILITY = 0.3
_WRINKLE_CURVATURE_STD = 0.0015


def _render_wrinkles(rng: np.random.Generator) -> Tensor:
    """Render tapering strokes. Most are shallow, and a few are deeper than 1."""
    shape = (_WRINKLE_COUNT, 1)
    along = np.linspace(-0.5, 0.5, _POINTS_PER_WRINKLE)
    length = np.exp(rng.uniform(math.log(_WRINKLE_LENGTH_PX[0]), math.log(_WRINKLE_LENGTH_PX[1]), shape))
    angle = rng.normal(0, _WRINKLE_ANGLE_STD, shape)
    angle += (rng.random(shape) < _VERTICAL_WRINKLE_PROBABILITY) * (math.pi / 2)
    path = along * length + 1j * rng.normal(0, _WRINKLE_CURVATURE_STD, shape) * (along * length) ** 2
    points = path * np.exp(1j * angle) + _ATLAS_SIDE * (rng.random(shape) + 1j * rng.random(shape))
    depths = rng.exponential(0.6, shape) * (1 - 4 * along**2) * length / _POINTS_PER_WRINKLE
    pixel_indices = points.imag.astype(int) % _ATLAS_SIDE * _ATLAS_SIDE + points.real.astype(int) % _ATLAS_SIDE
    strokes = torch.from_numpy(np.bincount(pixel_indices.ravel(), depths.ravel(), _ATLAS_SIDE**2)).float()
    spectrum = blur_spectrum(torch.fft.rfft2(strokes.view(_ATLAS_SIDE, _ATLAS_SIDE)), _WRINKLE_SIGMA_PX)
    return torch.fft.irfft2(spectrum) * (_WRINKLE_SIGMA_PX * math.sqrt(2 * math.pi))


def _compute_bandpass_spectrum(stream_name: str, inner_sigma: float, outer_sigma: float) -> Tensor:
    """Return the spectrum of difference-of-Gaussians noise with unit variance."""
    spectrum = blur_spectrum(get_white_noise_spectrum(stream_name, _ATLAS_SIDE), inner_sigma)
    spectrum = spectrum - blur_spectrum(spectrum, outer_sigma)
    return spectrum * (_ATLAS_SIDE**2 / (2**0.5 * torch.view_as_real(spectrum).square().sum().sqrt()))


@functools.cache
@torch.inference_mode(False)  # cached tensors are also used in training
def _get_atlas(device: torch.device) -> Tensor:
    """Return the beads, the wrinkles, and the five basis images of a steerable noise."""
    breaks = _compute_bandpass_spectrum("breaks", *_BREAK_SIGMAS_PX)
    breaks = breaks / math.sqrt(1 + math.hypot(*_ANGULAR_HARMONICS) ** 2 / 2)
    angle = torch.atan2(torch.fft.fftfreq(_ATLAS_SIDE)[:, None], torch.fft.rfftfreq(_ATLAS_SIDE))
    harmonics = [
        breaks * (weight * function(2 * order * angle))
        for order, weight in enumerate(_ANGULAR_HARMONICS, 1)
        for function in (torch.cos, torch.sin)
    ]
    beads, *basis = map(torch.fft.irfft2, [_compute_bandpass_spectrum("beads", *_BEAD_SIGMAS_PX), breaks, *harmonics])
    return torch.stack([beads, _render_wrinkles(create_rng("wrinkles")), *basis]).to(device)


def build_skin_detail_layers(masters: MasterPrints, z_id: Tensor) -> Tensor:
    """Return [F, 1 + len(SKIN_DETAIL_LAYERS), H, W]: each master's relief, then the layers to add to it."""
    atlas = _get_atlas(z_id.device)
    height, width = masters.ridges.shape[1:]
    offsets = LatentSampler(z_id, *latent_layout.SKIN_DETAIL_RANGE).sample_uniform_tensor(2).double()
    corners = torch.stack([offsets[:, 0] * (_ATLAS_SIDE - height), offsets[:, 1] * (_ATLAS_SIDE - width)], dim=1).long()
    layers = masters.ridges.new_empty(len(z_id), 1 + len(SKIN_DETAIL_LAYERS), height, width)
    relief, roughness, breaks, beads, pores, specks, wrinkles = layers.unbind(1)
    relief.copy_(masters.relief)
    torch.sub(masters.relief, masters.ridges, out=roughness)
    roughness.add_(resize_maps(masters.groove_depth + masters.edge_falloff, (height, width)))
    windows = (crop_windows(image, corners, (height, width)) for image in atlas.split(1))  # one in memory at a time
    beads.copy_(next(windows))
    torch.neg(next(windows), out=wrinkles)
    steered = next(windows)
    coefficients = (function(order * masters.orientation) for order in (2, 4) for function in (torch.cos, torch.sin))
    for basis_image, coefficient in zip(windows, coefficients, strict=True):
        steered = torch.addcmul(steered, basis_image, upsample_cells(coefficient), out=breaks)
    torch.neg(masters.pore_map, out=pores)
    torch.sub(beads, _SPECK_THRESHOLD, out=specks).clamp_(min=0)
    return layers
