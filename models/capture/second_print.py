"""A second print that overlaps a latent print. Its finger exists in that one impression only."""

import math

import torch
from torch import Tensor

from fpfactory.models.capture.capture_types import RenderedPrints
from fpfactory.models.capture.contact_outline import rotate_coordinates
from fpfactory.models.common.fields import sample_noise_texture
from fpfactory.models.common.random_streams import LATENT_DIM, LatentSampler
from fpfactory.models.finger.ridge_flow import sample_ridge_flow
from fpfactory.models.finger.ridge_synthesis import NODE_SPACING_PX, synthesize_ridges
from fpfactory.models.finger.traits import sample_default_traits
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.warping import warp_master

_RIDGES_SHAPE = (320, 256)  # in pixels, around the centre of the finger
_RADIUS_FRACTION = (0.75, 0.95)  # of half that shape
_DISTANCE_PX = (50, 130)  # from the centre of the first print
_RELATIVE_ROTATION = (math.radians(35), math.radians(325))
_RELATIVE_CONTRAST = (0.5, 0.85)  # to the first print's
_EDGE_WIDTH = 0.3  # in normalized radii
_PATCHINESS = 0.25
_PATCH_SIGMA_CELLS = 5.0
_PRESSURE = (-0.4, 0.1)
_SHARPNESS = 3.0
_SPECKLE = 0.35
_SPECKLE_SIGMA_PX = 0.8
_MIN_TOTAL_CONTRAST = 1e-6  # a frame may miss the first print


def _sample_ridges(sampler: LatentSampler) -> Tensor:
    """Sample the ridges [N, *_RIDGES_SHAPE] of new fingers."""
    # One window has a million positions, which a large dataset would repeat. A sum of two has 10^12.
    z_id = sample_noise_texture(sampler, 0.0, (1, LATENT_DIM)) + sample_noise_texture(sampler, 0.0, (1, LATENT_DIM))
    z_id = z_id[:, 0] / math.sqrt(2)
    height, width = (side + NODE_SPACING_PX for side in _RIDGES_SHAPE)
    flow = sample_ridge_flow(z_id, sample_default_traits(z_id), (height, width), NODE_SPACING_PX)
    node_shape = (height // NODE_SPACING_PX, width // NODE_SPACING_PX)
    return synthesize_ridges(flow, torch.stack([sample_noise_texture(sampler, 0.0, node_shape) for _ in range(2)], 1))


def render_second_print(sampler: LatentSampler, first: RenderedPrints, canvas: Canvas) -> Tensor:
    """Return the intensity [N, H, W] that a fainter print at another angle subtracts from each of `first`."""
    x, y = canvas.compute_cell_coordinates()
    weights = first.contrast / first.contrast.sum((1, 2), keepdim=True).clamp(min=_MIN_TOTAL_CONTRAST)
    first_x, first_y, first_contrast = ((weights * maps).sum((1, 2), keepdim=True) for maps in (x, y, first.contrast))

    distance = sampler.sample_uniform(*_DISTANCE_PX)
    direction = sampler.sample_uniform(0, 2 * math.pi)
    rotation = first.rotation + sampler.sample_uniform(*_RELATIVE_ROTATION)
    offset_x = x - first_x - distance * direction.cos()
    offset_y = y - first_y - distance * direction.sin()
    u, v = rotate_coordinates(offset_x, offset_y, rotation)
    radius = torch.hypot(2 * u / _RIDGES_SHAPE[1], 2 * v / _RIDGES_SHAPE[0]) / sampler.sample_uniform(*_RADIUS_FRACTION)
    patches = 1 + _PATCHINESS * canvas.sample_noise_texture(sampler, _PATCH_SIGMA_CELLS)
    envelope = (((1 - radius) / _EDGE_WIDTH).clamp(0, 1) * patches).clamp(0, 1)
    contrast = envelope * first_contrast * sampler.sample_uniform(*_RELATIVE_CONTRAST)

    relief = warp_master(_sample_ridges(sampler)[:, None], None, torch.stack([u, v], dim=1), canvas)
    speckle_sigma = _SPECKLE_SIGMA_PX * max(canvas.scale, 1.0)
    relief.add_(sample_noise_texture(sampler, speckle_sigma, (relief.shape[1], relief.shape[2])), alpha=_SPECKLE)
    coverage = relief.add_(sampler.sample_uniform(*_PRESSURE)).mul_(_SHARPNESS).sigmoid_()
    return coverage.mul_(canvas.resample_cells_to_raster(contrast))
