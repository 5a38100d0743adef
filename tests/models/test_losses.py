import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from fpfactory.models.common import contrastive_losses
from fpfactory.models.common.random_streams import create_rng
from fpfactory.models.stylegan2.layers import append_minibatch_stddev


@pytest.mark.parametrize("batch_size", [4, 8, 12])
def test_adjacent_pairs_share_exactly_one_latent(batch_size):
    z_id, z_app = contrastive_losses.sample_paired_latents(create_rng(batch_size), batch_size)
    shares_identity = (z_id[0::2] == z_id[1::2]).all(1)
    shares_appearance = (z_app[0::2] == z_app[1::2]).all(1)
    assert (shares_identity ^ shares_appearance).all()
    assert len(z_id.unique(dim=0)) == len(z_app.unique(dim=0)) == batch_size * 3 // 4


def test_equation_2_on_a_worked_example():
    z = torch.tensor([[1.0], [1.0], [2.0]])
    distances = torch.tensor([[0, 0.5, 0.6], [0.5, 0, 1.0], [0.6, 1.0, 0]])
    # Positive: (0.5 − 0.25) twice, over 2 pairs. Negative: (0.9 − 0.6) twice and 0 twice, over 4 pairs.
    assert contrastive_losses.compute_contrastive_loss(distances, z, 0.25, 0.9).item() == pytest.approx(0.25 + 0.15)


def test_equations_2_to_4_match_pillow_and_scipy(prints):
    images = prints[:4, :2].reshape(8, 96, 96).astype(np.float32) / 127.5 - 1
    _, z_app = contrastive_losses.sample_paired_latents(create_rng(0), 8)
    downsampled = [np.array(Image.fromarray(image).resize((32, 32), Image.Resampling.BILINEAR)) for image in images]
    blurred = [ndimage.gaussian_filter(image, 1.5, radius=3, mode="nearest") for image in downsampled]
    positive_losses = []
    negative_losses = []
    for i, j in itertools.permutations(range(8), 2):
        distance = np.mean((blurred[i] - blurred[j]) ** 2)
        if torch.equal(z_app[i], z_app[j]):
            positive_losses.append(max(distance - 0.01, 0))
        else:
            negative_losses.append(max(0.2 - distance, 0))
    vectors = contrastive_losses.compute_appearance_vectors(torch.from_numpy(images))
    distances = contrastive_losses.compute_appearance_distances(vectors)
    actual = contrastive_losses.compute_contrastive_loss(distances, z_app, 0.01, 0.2).item()
    assert min(np.mean(positive_losses), np.mean(negative_losses)) > 0
    assert actual == pytest.approx(np.mean(positive_losses) + np.mean(negative_losses), 1e-4)


@pytest.mark.parametrize("batch_size", [1, 2, 3, 6, 8])
def test_minibatch_stddev_accepts_any_batch_size(batch_size):
    features = torch.arange(batch_size).float().view(-1, 1, 1, 1).expand(-1, 2, 3, 3)
    expected = {1: 0, 2: 0.5, 3: 0, 6: 0.5, 8: np.std([0, 1, 2, 3])}[batch_size]
    assert torch.allclose(append_minibatch_stddev(features)[:, 2], torch.tensor(float(expected)), atol=2e-4)
