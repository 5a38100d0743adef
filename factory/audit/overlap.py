"""Verifies a duplicate over the whole overlap of two prints.

A match score uses only the best correspondences, so fingers that share a ridge flow can reach it by chance. Their
descriptors disagree at every unshared minutia, which the mean similarity over the aligned overlap detects.
"""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from fpfactory.matching.backend import Template
from fpfactory.models.recognition.keypoints import DESCRIPTOR_QUANTIZATION_SCALE, KEYPOINT_DTYPE

_MAX_CORRESPONDENCE_COUNT = 56
_INLIER_TOLERANCE_PX = 14
_INLIER_TOLERANCE_PER_PX = 0.13  # skin distortion grows with the distance between two points
_WARP_SCALE_PX = 90
_WARP_REGULARIZATION = 0.3
_OVERLAP_RADIUS_PX = 8
_SEARCH_RADIUS_PX = 16

# The null distribution, for `recognizer-fast`: `python -m benchmarks.quality.duplicates calibration` checks it.
# The mean similarity of two lookalikes over n points is normal, around _NULL_MEAN + _NULL_SELECTION_BIAS / sqrt(n).
_NULL_MEAN = 0.45
_NULL_SELECTION_BIAS = 1.45  # the alignment selects the best overlap, which matters more for a small one
_NULL_DEVIATION = 0.044


def _fit_warp(source: np.ndarray, target: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Fit a rigid transform plus a Gaussian kernel regression of its residuals. Positions are complex, x + iy."""
    source_offsets = source - source.mean()
    target_offsets = target - target.mean()
    rotation = np.exp(1j * np.angle(np.vdot(source_offsets, target_offsets)))

    def compute_kernel(positions: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * (np.abs(positions[:, None] - source) / _WARP_SCALE_PX) ** 2)

    gram = compute_kernel(source) + _WARP_REGULARIZATION * np.eye(len(source))
    weights = np.linalg.solve(gram, target_offsets - rotation * source_offsets)
    return lambda positions: (
        target.mean() + rotation * (positions - source.mean()) + compute_kernel(positions) @ weights
    )


def _measure_overlap(first_template: Template, second_template: Template) -> np.ndarray:
    """Align two templates and return the descriptor similarity at each point of the first inside their overlap."""
    first = np.frombuffer(first_template.local_features, KEYPOINT_DTYPE)
    second = np.frombuffer(second_template.local_features, KEYPOINT_DTYPE)
    if not (len(first) and len(second)):
        return np.zeros(0)
    even = first["even"].astype(np.float32) @ second["even"].astype(np.float32).T
    odd = first["odd"].astype(np.float32) @ second["odd"].astype(np.float32).T
    similarities = (even + np.abs(odd)) / DESCRIPTOR_QUANTIZATION_SCALE**2

    row_maxima = similarities.max(1)
    rows = np.flatnonzero(row_maxima >= similarities.max(0)[similarities.argmax(1)])  # mutual nearest neighbours
    rows = rows[np.argsort(-row_maxima[rows], kind="stable")[:_MAX_CORRESPONDENCE_COUNT]]
    columns = similarities[rows].argmax(1)
    source = first["position"][rows]
    target = second["position"][columns]
    rotations = second["direction"][columns] * first["direction"][rows].conj() * np.sign(odd[rows, columns])

    offsets = source - source[:, None]
    tolerances = _INLIER_TOLERANCE_PX + _INLIER_TOLERANCE_PER_PX * np.abs(offsets)
    consistent = np.abs(target - target[:, None] - offsets * rotations) < tolerances
    consistent &= consistent.T
    inliers = consistent[consistent.sum(1).argmax()]

    warp = _fit_warp(source[inliers], target[inliers])
    distances = np.abs(warp(first["position"])[:, None] - second["position"])
    return np.where(distances < _SEARCH_RADIUS_PX, similarities, 0).max(1)[distances.min(1) < _OVERLAP_RADIUS_PX]


def score_overlap(first: Template, second: Template) -> float:
    """Return the overlap's mean similarity as a standard score among lookalikes, or -inf if there is no overlap."""
    similarities = _measure_overlap(first, second)
    if not len(similarities):
        return -math.inf
    expected = _NULL_MEAN + _NULL_SELECTION_BIAS / math.sqrt(len(similarities))
    return float(similarities.mean() - expected) / _NULL_DEVIATION


def compute_overlap_threshold(pair_count: float, false_alarm: float) -> float:
    """Return the `score_overlap` that any of `pair_count` lookalike pairs reaches with probability `false_alarm`."""
    return -NormalDist().inv_cdf(false_alarm / max(1, pair_count))
