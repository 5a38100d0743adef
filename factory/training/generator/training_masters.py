"""The fixed set of master prints on which sensors are trained."""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.image_ops import resize_maps, to_sampling_grid
from fpfactory.models.common.random_streams import LATENT_DIM, create_rng, sample_standard_normal
from fpfactory.models.finger.master import generate_master_prints
from fpfactory.models.finger.skin_detail import build_skin_detail_layers

TRAINING_MASTER_COUNT = 16  # no network sees more than a ridge or two at once, so a few are enough


@functools.cache
def get_master_layers(master_index: int, device: torch.device) -> Tensor:
    """Return a master print's relief without edge falloff, and its detail layers, as [1, 1 + layers, H, W]."""
    z_id = sample_standard_normal(create_rng("training master", master_index), 1, LATENT_DIM).to(device)
    master = generate_master_prints(z_id)
    layers = build_skin_detail_layers(master, z_id)
    layers[:, 0] += resize_maps(master.edge_falloff, (layers.shape[2], layers.shape[3]))
    return layers


def sample_master_layers(master_index: int, u: Tensor, v: Tensor) -> Tensor:
    """Sample the layers at `u` and `v` [H, W], in pixels from the master print's centre."""
    layers = get_master_layers(master_index, u.device)
    grid = to_sampling_grid(u * (2 / layers.shape[3]), v * (2 / layers.shape[2]))
    return F.grid_sample(layers, grid[None], padding_mode="reflection", align_corners=False)
