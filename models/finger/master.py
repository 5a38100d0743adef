"""The master print: a finger's skin as a height map, which depends only on z_id and the finger's traits."""

from typing import NamedTuple

import torch
from torch import Tensor

from fpfactory.models.common import latent_layout
from fpfactory.models.common.fields import CELL_SIZE_PX, compute_grid_coordinates, sample_noise_texture
from fpfactory.models.common.image_ops import interpolate_images, resize_maps
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.finger.grooves import sample_groove_depth
from fpfactory.models.finger.pores import sample_pores
from fpfactory.models.finger.ridge_flow import RidgeFlow, sample_ridge_flow
from fpfactory.models.finger.ridge_synthesis import NODE_SPACING_PX, synthesize_ridges
from fpfactory.models.finger.spots import render_spots
from fpfactory.models.finger.traits import FingerTraits, sample_default_traits

MASTER_SHAPE = (576, 640)

# The finger's outline, from the centre of the master print.
_HALF_WIDTH_PX = 330
_TIP_DISTANCE_PX = 288
_JOINT_DISTANCE_PX = 240
_FALLOFF_START = 0.85  # this and the next are in squared normalized radii
_FALLOFF_WIDTH = 0.25
_FALLOFF_SLOPE = 30

_PORE_RADIUS_PX = 2.5
_PORE_DEPTH = (0.8, 2.8)
_WIDTH_VARIATION_SIGMA_PX = 5.0
_WIDTH_VARIATION = (0.08, 0.18)  # an offset of the relief, which widens or narrows a ridge
_ROUGHNESS_SIGMA_PX = 2.0
_ROUGHNESS = (0.08, 0.2)

# Pores at 1,000 dpi.
_FINE_PORE_RADIUS_PX = 4.0
_FINE_PORE_DEPTH = 2.2


class MasterPrints(NamedTuple):
    relief: Tensor  # [F, H, W]: ridges near 1, valleys near -1, and grooves and the edge below that
    ridges: Tensor  # [F, H, W]: the relief without pores, grooves or an edge
    edge_falloff: Tensor  # [F, H / 2, W / 2]: the depth that is subtracted towards the finger's edge
    groove_depth: Tensor  # [F, H / 2, W / 2]: of creases and scars
    orientation: Tensor  # [F, H / 4, W / 4], as in RidgeFlow
    period: Tensor
    finger_scale: Tensor  # [F], as in FingerTraits
    pores: Tensor  # [F, 3, S], as `sample_pores` returns them
    pore_map: Tensor  # [F, H, W]: near 1 at the centre of a pore, and 0 between pores


def _compute_edge_falloff(x: Tensor, y: Tensor) -> Tensor:
    squared_radius = (x / _HALF_WIDTH_PX).square() + (y.clamp(max=0) / _TIP_DISTANCE_PX).square().square()
    squared_radius = torch.maximum(squared_radius, (y / _JOINT_DISTANCE_PX).clamp(min=0).square())
    return _FALLOFF_SLOPE * (squared_radius - _FALLOFF_START).clamp(0, _FALLOFF_WIDTH)


def _generate_ridges(z_id: Tensor, traits: FingerTraits, sampler: LatentSampler) -> tuple[Tensor, RidgeFlow]:
    """Return the ridges, and their flow over the cells. The flow is sampled at nodes that include the border."""
    height, width = (side + NODE_SPACING_PX for side in MASTER_SHAPE)
    flow = sample_ridge_flow(z_id, traits, (height, width), NODE_SPACING_PX)
    node_shape = (height // NODE_SPACING_PX, width // NODE_SPACING_PX)
    initial_phasors = torch.stack([sample_noise_texture(sampler, 0.0, node_shape) for _ in range(2)], dim=1)
    cos, sin, period = (
        resize_maps(node_map, (height // CELL_SIZE_PX, width // CELL_SIZE_PX))[:, 1:-1, 1:-1]
        for node_map in ((2 * flow.orientation).cos(), (2 * flow.orientation).sin(), flow.period)
    )
    return synthesize_ridges(flow, initial_phasors), RidgeFlow(torch.atan2(sin, cos) / 2, period, flow.crease_y)


def _generate_batch(z_id: Tensor, traits: FingerTraits) -> MasterPrints:
    sampler = LatentSampler(z_id, *latent_layout.MASTER_SKIN_RANGE)
    ridges, flow = _generate_ridges(z_id, traits, sampler)
    pores = sample_pores(sampler, ridges, flow)
    pore_map = render_spots(pores, _PORE_RADIUS_PX, _PORE_RADIUS_PX, MASTER_SHAPE)
    relief = torch.addcmul(ridges, pore_map, sampler.sample_uniform(*_PORE_DEPTH), value=-1)
    roughness = sample_noise_texture(sampler, _ROUGHNESS_SIGMA_PX, MASTER_SHAPE)
    relief.addcmul_(roughness, sampler.sample_uniform(*_ROUGHNESS))

    height, width = MASTER_SHAPE
    x, y = compute_grid_coordinates((height // 2, width // 2), height, z_id.device)
    groove_depth = sample_groove_depth(sampler, flow.crease_y, MASTER_SHAPE)
    outline_scale = traits.finger_scale.clamp(max=1).view(-1, 1, 1)  # a larger finger still ends within the map
    edge_falloff = _compute_edge_falloff(x / outline_scale, y / outline_scale)
    width_noise = sample_noise_texture(sampler, _WIDTH_VARIATION_SIGMA_PX / 2, (height // 2, width // 2))
    coarse_depth = (groove_depth + edge_falloff).addcmul_(width_noise, sampler.sample_uniform(*_WIDTH_VARIATION))
    relief -= resize_maps(coarse_depth, MASTER_SHAPE)
    return MasterPrints(
        relief, ridges, edge_falloff, groove_depth, flow.orientation, flow.period, traits.finger_scale, pores, pore_map
    )


def generate_master_prints(z_id: Tensor, traits: FingerTraits | None = None) -> MasterPrints:
    """Generate a master print for each row of `z_id` [F, LATENT_DIM].

    Phase relaxation amplifies rounding errors. It therefore runs in float32, and on a CPU one finger at a time, so
    that a finger does not depend on its batch.
    """
    batch_size = len(z_id) if z_id.is_cuda else 1
    with torch.autocast(z_id.device.type, enabled=False):
        columns = (tensor.split(batch_size) for tensor in (z_id, *(traits or sample_default_traits(z_id))))
        batches = [_generate_batch(latents, FingerTraits(*fields)) for latents, *fields in zip(*columns, strict=True)]
    return batches[0] if len(batches) == 1 else MasterPrints(*map(torch.cat, zip(*batches, strict=True)))


def compute_high_resolution_relief(masters: MasterPrints) -> Tensor:
    """Return the relief at 1,000 dpi, [F, 2H, 2W], in which the same pores are sharper and deeper."""
    relief = interpolate_images(masters.relief[:, None], factor=2, mode="bicubic")[:, 0]
    pores = torch.cat([2 * masters.pores[:, :2], masters.pores[:, 2:]], dim=1)
    pore_map = render_spots(pores, _FINE_PORE_RADIUS_PX, _FINE_PORE_RADIUS_PX, (relief.shape[1], relief.shape[2]))
    return relief.sub_(pore_map, alpha=_FINE_PORE_DEPTH)
