"""Evaluates a generator on fixed latents."""

import torch
from torch import Tensor

from fpfactory.formats import png
from fpfactory.models.common import contrastive_losses
from fpfactory.models.common.generator import FingerprintGenerator, to_uint8
from fpfactory.models.common.random_streams import LATENT_DIM, create_rng, sample_standard_normal
from fpfactory.models.recognition.recognizer import Recognizer
from fpfactory.training.learner import SnapshotEvaluation

FRECHET_IMAGE_COUNT = 256
_FRECHET_BATCH_SIZE = 8
_FINGER_COUNT = 8
_APPEARANCE_COUNT = 16
_GRID_FINGER_COUNT = 4
_GRID_APPEARANCE_COUNT = 6
_MIN_SCORE_GAP = 0.01


def _factor_covariance(vectors: Tensor) -> Tensor:
    """Return A such that AᵀA is the covariance of `vectors` [N, D]."""
    return (vectors - vectors.mean(0)).double() / max(1, len(vectors) - 1) ** 0.5


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the Fréchet distance between the Gaussians fitted to the vectors `first` [N, D] and `second` [M, D]."""
    first_factor = _factor_covariance(first)
    second_factor = _factor_covariance(second)
    mean_term = (first.mean(0) - second.mean(0)).square().sum()
    cross_term = torch.linalg.matrix_norm(first_factor @ second_factor.T, "nuc")
    return (mean_term + first_factor.square().sum() + second_factor.square().sum() - 2 * cross_term).item()


def _average_pairs(pair_values: Tensor, *, same_finger: bool, same_appearance: bool) -> float:
    """Average `pair_values`, a matrix over the fingers × appearances images, over the pairs of one kind."""
    is_same_finger = torch.eye(_FINGER_COUNT, dtype=torch.bool, device=pair_values.device)
    is_same_appearance = torch.eye(_APPEARANCE_COUNT, dtype=torch.bool, device=pair_values.device)
    mask = torch.kron(is_same_finger == same_finger, is_same_appearance == same_appearance)
    return pair_values[mask].mean().item()


@torch.inference_mode()
def evaluate_generator(
    generator: FingerprintGenerator,
    device: torch.device,
    recognizer: Recognizer | None = None,
    real_embeddings: Tensor | None = None,
) -> SnapshotEvaluation:
    """Render fixed fingers, each with the same fixed appearances, and compare the images.

    Args:
        generator: The generator to evaluate.
        device: Its device.
        recognizer: With `real_embeddings`, adds the identity scores and the Fréchet distance.
        real_embeddings: The recognizer's embeddings of real prints.

    Returns:
        The metrics and an image grid. `appearance_ratio` is d_app between two fingers with one z_app, divided by d_app
        between unrelated images. The selection error is the Fréchet distance, divided by the gap between the same- and
        different-identity scores.
    """

    def render_images(z_id: Tensor, z_app: Tensor) -> Tensor:
        z_id = z_id.to(device)
        return generator(generator.generate_identity_state(z_id), z_id, z_app.to(device)).clamp(-1, 1)

    z_app = sample_standard_normal(create_rng("measured appearances"), 1, _APPEARANCE_COUNT, LATENT_DIM)
    z_ids = sample_standard_normal(create_rng("measured fingers"), _FINGER_COUNT, 1, LATENT_DIM)
    images = torch.stack([render_images(z_id, z_app) for z_id in z_ids])
    grid = png.tile_images(to_uint8(images[:_GRID_FINGER_COUNT, :_GRID_APPEARANCE_COUNT]).cpu().numpy())
    appearance_vectors = contrastive_losses.compute_appearance_vectors(images.flatten(0, 1))
    d_app = contrastive_losses.compute_appearance_distances(appearance_vectors)
    same_distance = _average_pairs(d_app, same_finger=False, same_appearance=True)
    unrelated_distance = _average_pairs(d_app, same_finger=False, same_appearance=False)
    metrics = {
        "same_appearance": same_distance,
        "unrelated_appearance": unrelated_distance,
        "appearance_ratio": same_distance / (unrelated_distance + 1e-12),
    }
    if recognizer is None or real_embeddings is None:
        return SnapshotEvaluation(metrics, grid)

    embeddings = torch.cat([recognizer.compute_embeddings(finger[:, None], generator.dpi) for finger in images])
    scores = embeddings @ embeddings.T
    genuine_score = _average_pairs(scores, same_finger=True, same_appearance=False)
    impostor_score = _average_pairs(scores, same_finger=False, same_appearance=False)
    latents = sample_standard_normal(create_rng("measured distribution"), len(real_embeddings), 2, LATENT_DIM)
    fake_batches = (render_images(z[:, 0], z[:, 1:]) for z in latents.split(_FRECHET_BATCH_SIZE))
    fake_embeddings = [recognizer.compute_embeddings(batch[:, None], generator.dpi) for batch in fake_batches]
    frechet_distance = compute_frechet_distance(torch.cat(fake_embeddings), real_embeddings)
    metrics |= {
        "same_identity_score": genuine_score,
        "different_identity_score": impostor_score,
        "frechet_distance": frechet_distance,
    }
    return SnapshotEvaluation(metrics, grid, frechet_distance / max(genuine_score - impostor_score, _MIN_SCORE_GAP))
