"""Training crops keep their ground truth through flips, rotations and degradations."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional as F

from fpfactory import Synthesizer
from fpfactory.models.augmentation.degrade import sample_degraded_crops
from fpfactory.models.common.random_streams import create_rng

SIDE = 96


@pytest.fixture(scope="module")
def crops():
    """The rows are 2 fingers × 6 impressions × 4 crops."""
    synthesizer = Synthesizer(generators="procedural", size="250x288", impressions=6, truth=True, hardship=0)
    return sample_degraded_crops(synthesizer.render_batch(range(2)), SIDE, 1, 4, create_rng(0))


def test_orientation_and_minutiae_describe_the_clean_ridges(crops):
    truth = crops.truth
    agreements = []
    minutia_coherences = []
    all_coherences = []
    for clean, mask, orientation, offset in zip(
        truth.clean.numpy(), truth.mask.numpy(), truth.orientation.numpy(), truth.minutiae.offset, strict=True
    ):
        gradient_y, gradient_x = np.gradient(clean)
        structure_tensor = -ndimage.gaussian_filter((gradient_x + 1j * gradient_y) ** 2, 4)[2::4, 2::4]
        coherence = (
            abs(structure_tensor) / (ndimage.gaussian_filter(gradient_x**2 + gradient_y**2, 4) + 1e-9)[2::4, 2::4]
        )
        is_inside = ndimage.binary_erosion(mask > 0.99, iterations=8)[2::4, 2::4]
        agreements.extend(np.cos(np.angle(structure_tensor) - np.arctan2(orientation[1], orientation[0]))[is_inside])
        minutia_coherences.extend(coherence[is_inside & (offset.norm(dim=0) < 3).numpy()])
        all_coherences.extend(coherence[is_inside])
    assert np.median(agreements) > 0.98
    assert np.mean(agreements) > 0.9
    assert np.median(minutia_coherences) < np.quantile(all_coherences, 0.15)  # ridges are least parallel at minutiae


def test_an_ending_points_along_its_ridge_and_a_bifurcation_along_its_valley(crops):
    minutiae = crops.truth.minutiae
    is_visible = F.avg_pool2d(crops.truth.mask, 4) > 0.99
    index, row, column = ((minutiae.offset.abs().amax(1) < 2) & is_visible).nonzero().T
    probes = minutiae.offset[index, :, row, column] + 5 * minutiae.direction[index, :, row, column]
    x, y = (probes + torch.stack([column, row], 1) * 4 + 1.5).round().long().clamp(0, SIDE - 1).T
    is_on_ridge = crops.truth.clean[index, y, x] < 0
    assert len(index) > 50
    assert (is_on_ridge == minutiae.is_ending[index, 0, row, column]).float().mean() > 0.85


def test_degraded_images_keep_their_ridges_or_lose_their_mask(crops):
    correlations = [
        np.corrcoef((image - ndimage.gaussian_filter(image, 4)).ravel(), clean.ravel())[0, 1]
        for image, clean, mask in zip(crops.images[:, 0].numpy(), crops.truth.clean, crops.visibility_mask, strict=True)
        if mask.mean() > 0.6
    ]
    assert np.median(correlations) > 0.5
    assert 0 < (crops.visibility_mask.sum((1, 2, 3)) == 0).sum() < len(crops.images) / 4  # some crops have no finger


def test_the_crops_of_one_group_show_the_same_skin(crops):
    centres = crops.truth.finger_position[:, :, SIDE // 8, SIDE // 8]
    distances = torch.cdist(centres, centres)
    is_same_group = crops.truth.group[:, None] == crops.truth.group
    assert is_same_group.sum(1).tolist() == [6] * 48
    assert distances[is_same_group].median() < SIDE / 3 < SIDE * 2 / 3 < distances[~is_same_group].median()
