"""Pores, creases and the rasterizer that draws them."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional as F

from fpfactory.models.common.random_streams import LATENT_DIM, LatentSampler, create_rng, sample_standard_normal
from fpfactory.models.finger.grooves import sample_groove_depth
from fpfactory.models.finger.master import MASTER_SHAPE, compute_high_resolution_relief, generate_master_prints
from fpfactory.models.finger.pores import sample_pores
from fpfactory.models.finger.ridge_flow import RidgeFlow
from fpfactory.models.finger.skin_detail import SKIN_DETAIL_LAYERS, build_skin_detail_layers
from fpfactory.models.finger.spots import render_spots

Z_ID = sample_standard_normal(create_rng("skin"), 40, LATENT_DIM)


def test_spots_equal_a_direct_evaluation_even_across_the_border():
    spots = torch.tensor([[[0.3, -9.8, 1.2, 40.0], [-1.6, 2.5, 0.0, 0.0], [1.0, 2.0, 0.5, 3.0]]])
    y, x = np.mgrid[:12, :20] - np.array([5.5, 9.5])[:, None, None]
    expected = np.zeros((12, 20))
    for spot_x, spot_y, amplitude in spots[0].T.tolist():
        weights = [(1 - (offset / 2.5) ** 2).clip(min=0) ** 2 for offset in (x - spot_x, y - spot_y)]
        expected = np.maximum(expected, amplitude * weights[0] * weights[1])
    np.testing.assert_allclose(render_spots(spots, 2.5, 2.5, (12, 20))[0], expected, atol=1e-5)


@pytest.mark.parametrize("angle", [0.1, 0.8, 1.5, -0.5])
def test_pores_lie_on_the_centre_lines_9_to_12_px_apart(angle):
    side = 256
    period = 9.5
    y, x = np.mgrid[:side, :side] - (side - 1) / 2
    ridges = torch.tensor(np.cos((y * np.cos(angle) - x * np.sin(angle)) * 2 * np.pi / period)).float()[None]
    cells = torch.ones(1, side // 4, side // 4)
    pores = sample_pores(LatentSampler(Z_ID[:1]), ridges, RidgeFlow(cells * angle, cells * period, None))[0].numpy()
    pore_x, pore_y, _ = pores[:, pores[2] > 0]
    across = pore_y * np.cos(angle) - pore_x * np.sin(angle)
    ridge_indices = np.round(across / period)
    assert np.abs(across - ridge_indices * period).max() < 0.2
    along = pore_x * np.cos(angle) + pore_y * np.sin(angle)
    spacings = np.concatenate([np.diff(np.sort(along[ridge_indices == index])) for index in set(ridge_indices)])
    assert 9 < spacings.mean() < 12


def test_the_pore_layer_and_the_1000_dpi_relief_have_the_same_pores():
    masters = generate_master_prints(Z_ID[:1])
    layer = build_skin_detail_layers(masters, Z_ID[:1])[0, 1 + SKIN_DETAIL_LAYERS.index("pores")]
    upsampled = F.interpolate(masters.relief[:, None], scale_factor=2, mode="bicubic")[:, 0]
    fine_pores = F.avg_pool2d(compute_high_resolution_relief(masters) - upsampled, 2)[0]
    assert np.corrcoef(layer.flatten(), fine_pores.flatten())[0, 1] > 0.95
    assert masters.ridges[0][layer < -0.5].mean() > 0.75


def test_fingers_have_from_no_creases_to_dozens_and_more_towards_the_joint():
    joint_y = 200
    depth = sample_groove_depth(LatentSampler(Z_ID), torch.full((len(Z_ID), 1, 1), float(joint_y)), MASTER_SHAPE)
    above_joint = depth[:, : (MASTER_SHAPE[0] // 2 + joint_y - 16) // 2].numpy() > 0.3
    counts = [ndimage.label(mask, np.ones((3, 3)))[1] for mask in above_joint]
    assert min(counts) == 0
    assert max(counts) >= 20
    assert above_joint[:, -80:].mean() > 1.2 * above_joint[:, -160:-80].mean()
