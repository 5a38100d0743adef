import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.data import DataLoader

import fpfactory
from fpfactory.models.recognition.augment import augment_prints
from fpfactory.models.recognition.correspondence import build_ground_truth_targets
from fpfactory.models.recognition.keypoints import DESCRIPTOR_HALF_DIM, pack_keypoints
from fpfactory.models.recognition.matching import match_keypoints
from fpfactory.models.recognition.steered import FEATURE_STRIDE, SteeredBackbone
from fpfactory.models.recognition.steered_designs import STEERED_DESIGNS


def rotate_features_90_degrees(features):
    """Rotate the maps from x towards y. Vectors rotate by 90 degrees, and axes by 180."""
    scalars, x, y, axes = features.rot90(-1, (2, 3)).split([10, 5, 5, 4], 1)
    return torch.cat([scalars, -y, x, -axes], 1)


@pytest.mark.parametrize("backbone", STEERED_DESIGNS)
def test_ring_samples_are_rotation_invariant_and_reversal_negates_only_the_odd_component(backbone):
    network = SteeredBackbone(STEERED_DESIGNS[backbone])
    features = torch.randn(1, 24, 21, 21, generator=torch.Generator().manual_seed(0))
    point = torch.tensor([[[8.0, 12.0]]])
    direction = torch.tensor([[[0.6, 0.8]]])
    even, odd = network._sample_rings(features, point, direction)
    assert min(even.std(), odd.std()) > 0.5
    torch.testing.assert_close(network._sample_rings(features, point, -direction), (even, -odd), atol=1e-4, rtol=0)
    rotated_point = torch.tensor([[[20 - 12.0, 8.0]]])
    rotated_direction = torch.tensor([[[-0.8, 0.6]]])
    actual = network._sample_rings(rotate_features_90_degrees(features), rotated_point, rotated_direction)
    torch.testing.assert_close(actual, (even, odd), atol=1e-4, rtol=0)


def sample_keypoints(rng, side=12):
    """Return random descriptors on a lattice of 12 px."""
    count = side**2
    vectors = rng.normal(size=(count, 2 * DESCRIPTOR_HALF_DIM))
    angles = rng.uniform(0, np.pi, count)
    return pack_keypoints(
        12.0 * np.mgrid[:side, :side].reshape(2, -1).T,
        np.column_stack([np.cos(angles), np.sin(angles)]),
        vectors / np.linalg.norm(vectors, axis=1)[:, None],
        np.ones(count),
        np.tile([0.5, 0.25], (count, 1)),
    )


@pytest.mark.parametrize("backbone", STEERED_DESIGNS)
@given(seed=st.integers(0, 1000), angle=st.floats(-np.pi, np.pi))
def test_score_requires_a_rigid_transform_and_is_invariant_to_it(backbone, seed, angle):
    def match(first, second):
        return match_keypoints(backbone, first.tobytes(), second.tobytes())

    rng = np.random.default_rng(seed)
    first = sample_keypoints(rng)
    signs = rng.choice([-1, 1], len(first))
    second = first.copy()
    rotation = 1j ** round(angle) if backbone == "dense" else np.exp(1j * angle)  # dense keypoints lie on a lattice
    second["position"] = first["position"] * rotation + (240 + 180j)
    second["direction"] *= rotation * signs
    second["odd"] *= signs[:, None].astype(np.int8)
    result = match(first, second)
    assert result.score == pytest.approx(match(first, first).score, abs=0.01)
    assert result.score == match(second, first).score > 0.9
    assert len(result.first_positions) > 40
    np.testing.assert_allclose(result.second_positions, result.first_positions * rotation + 240 + 180j, atol=0.01)
    second["position"] = rng.permutation(second["position"])
    assert match(first, second).score < 0.3
    assert match(first, sample_keypoints(rng)).score < 0.02
    assert match(first, first[:0]).score == 0


def test_targets_follow_the_augmented_image_in_a_non_square_frame():
    """The orientation is checked against the image's gradients, and the warp against the cell spacing."""
    synthesizer = fpfactory.Synthesizer(generators="procedural", truth=True, hardship=0, impressions=2, size="256x320")
    batch = next(iter(DataLoader(synthesizer, 6)))
    views = augment_prints(batch["clean"], 0.5, np.random.default_rng(0), 0.01, batch["label"])
    targets = build_ground_truth_targets(views, batch, 500)
    assert views.images.shape == (6, 1, 140, 112)
    gradient_y, gradient_x = torch.gradient(views.images[:, 0], dim=(1, 2))
    structure_tensor = torch.view_as_real(-torch.complex(gradient_x, gradient_y).square()).permute(0, 3, 1, 2)
    agreement = (F.normalize(F.avg_pool2d(structure_tensor, 9, FEATURE_STRIDE, 4)) * targets.orientation).sum(1)
    assert agreement[targets.mask > 0.9].mean() > 0.9
    cell_spacings = (targets.warp[:, :, 17, 14] - targets.warp[:, :, 17, 13]).norm(dim=1)
    assert cell_spacings.mean().item() == pytest.approx(2 * FEATURE_STRIDE, rel=0.1)
