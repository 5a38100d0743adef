"""The match score of the `steered` backbone: how many of the best descriptor matches agree on one rigid transform."""

import numpy as np

from fpfactory.models.recognition.keypoints import NO_MATCH, KeypointMatch, compute_descriptor_products

_MAX_MATCH_COUNT = 56
_BASELINE_SIMILARITY = 0.3  # of unrelated descriptors
# Skin stretches, so the tolerance grows with the distance between two matches.
_TOLERANCE_PX = 14
_TOLERANCE_PER_PX = 0.13
_INDEPENDENCE_DISTANCE_PX = 40  # closer points cover the same ridges, so their agreement has less weight


def _find_mutual_matches(
    first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Find the most similar pairs of keypoints that are each other's best match.

    Returns:
        Indices into `first`, indices into `second`, similarities, and signs: −1 where the directions are opposite.
    """
    similarities, odd_products = compute_descriptor_products(first, second)
    similarities += np.abs(odd_products)
    best_columns = similarities.argmax(1)
    best_similarities = similarities[np.arange(len(first)), best_columns]
    rows = np.flatnonzero(best_similarities >= similarities.max(0)[best_columns])
    rows = rows[np.argsort(-best_similarities[rows], kind="stable")[:_MAX_MATCH_COUNT]]
    columns = best_columns[rows]
    signs = np.sign(odd_products[rows, columns])
    return rows, columns, best_similarities[rows], signs


def match_steered_keypoints(first: np.ndarray, second: np.ndarray) -> KeypointMatch:
    """Compare the keypoints of two prints.

    Args:
        first: An array of `KEYPOINT_DTYPE`.
        second: Another such array.

    Returns:
        The match. Its score is near 0 for different fingers, about 1 for a print and itself, and 0 for an empty array.
    """
    if not (len(first) and len(second)):
        return NO_MATCH
    first_indices, second_indices, similarities, signs = _find_mutual_matches(first, second)
    rotations = second["direction"][second_indices] * first["direction"][first_indices].conj() * signs
    first_positions = first["position"][first_indices]
    second_positions = second["position"][second_indices]
    first_offsets = first_positions - first_positions[:, None]
    second_offsets = second_positions - second_positions[:, None]
    distances = np.abs(first_offsets)
    errors = np.abs(second_offsets - first_offsets * rotations) / (_TOLERANCE_PX + _TOLERANCE_PER_PX * distances)
    independence = np.minimum(distances / _INDEPENDENCE_DISTANCE_PX, 1)
    agreement = np.maximum(1 - np.maximum(errors, errors.T) ** 2, 0) * independence
    weights = (np.maximum(similarities - _BASELINE_SIMILARITY, 0) / (1 - _BASELINE_SIMILARITY)) ** 2
    support = agreement @ weights
    is_matched = agreement[support.argmax()] > 0
    score = float(np.sqrt(weights @ support) / _MAX_MATCH_COUNT)
    return KeypointMatch(score, first_positions[is_matched], second_positions[is_matched], similarities[is_matched])
